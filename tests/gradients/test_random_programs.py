"""Random programs with variables, branches, loops and calls mean the same in every form."""

import numpy as np
from forms import assert_close
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hilt

REGISTERS, VARIABLES = 3, 2
# All are bounded, and none is steep, so that rounding differences stay small.
OPS = {
    "add": lambda a, b: (a + b) / 2,
    "multiply": lambda a, b: hilt.tanh(a * b),
    "mix": lambda a, b: hilt.sin(a - hilt.reduce_mean(b)),
    "reverse": lambda a, b: a[::-1],
    "copy": lambda a, b: a,
    "stop": lambda a, b: hilt.stop_gradient(a) * hilt.cos(b),
}
register, variable = st.integers(0, REGISTERS - 1), st.integers(0, VARIABLES - 1)
simple = st.one_of(
    st.tuples(st.just("op"), st.sampled_from(list(OPS)), register, register, register),
    st.tuples(st.just("read"), variable, register),
    st.tuples(st.just("write"), st.sampled_from(["assign", "assign_add", "assign_sub"]), variable, register),
)


def blocks(depth):
    if depth == 0:
        return st.lists(simple, min_size=1, max_size=3)
    inner = blocks(depth - 1)
    compound = st.one_of(
        st.tuples(st.just("cond"), register, inner, inner),
        st.tuples(st.just("loop"), st.integers(0, 3), inner),
        st.tuples(st.just("call"), inner),
    )
    return st.lists(st.booleans().flatmap(lambda flat: simple if flat else compound), min_size=1, max_size=3)


def interpret(block, values, variables, call):
    """Returns the registers after `block`. `call` wraps the blocks that are functions."""
    for statement in block:
        values = perform(statement, list(values), variables, call)
    return values


def perform(statement, values, variables, call):
    def run(block, values):
        return interpret(block, values, variables, call)

    match statement:
        case "op", name, target, a, b:
            values[target] = OPS[name](values[a], values[b])
        case "read", source, target:
            values[target] = hilt.sin(variables[source] * values[target] + 0.5)
        case "write", method, target, source:
            getattr(variables[target], method)(values[source] / 2)
        case "cond", tested, then, otherwise:
            return hilt.cond(
                values[tested][0] > 0.123, lambda: run(then, values), lambda: run(otherwise, values)
            )
        case "loop", count, body:
            return hilt.while_loop(lambda i, _: i < count, lambda i, xs: (i + 1, run(body, xs)), (0, values))[
                1
            ]
        case "call", body:
            return call(lambda first: run(body, [first, *values[1:]]))(values[0])
    return values


def loss(block, inputs, variables, call=hilt.function):
    values = interpret(block, inputs, variables, call)
    return hilt.add_n([hilt.reduce_sum(hilt.sin(x + index)) for index, x in enumerate([*values, *variables])])


def unchanged(fn):
    return fn


def with_tape(block, arrays, call, forward=unchanged, whole=unchanged):
    variables = [hilt.Variable(array) for array in arrays[REGISTERS:]]

    @whole
    def step(inputs):
        with hilt.GradientTape() as tape:
            tape.watch(inputs)
            y = forward(lambda xs: loss(block, xs, variables, call))(inputs)
        return [y, *tape.gradient(y, inputs + variables, unconnected_gradients="zero")]

    return [x.numpy() for x in step([hilt.constant(array) for array in arrays[:REGISTERS]]) + variables]


def in_graph(block, arrays):
    """A function orders the effects, which a graph alone leaves open."""
    with hilt.Graph().as_default() as graph:
        variables = [hilt.Variable(array) for array in arrays[REGISTERS:]]
        inputs = [hilt.placeholder(hilt.float64, [None]) for _ in range(REGISTERS)]
        y = hilt.function(lambda xs: loss(block, xs, variables))(inputs)
        fetches = [y, *hilt.gradients(y, inputs + variables, unconnected_gradients="zero")]
    with hilt.Session(graph) as sess:
        sess.run([v.initializer for v in variables])
        return sess.run(fetches, dict(zip(inputs, arrays, strict=False))) + sess.run(variables)


@settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(blocks(3), st.integers(0, 99))
def test_forms_agree(block, seed):
    arrays = np.random.default_rng(seed).uniform(-1, 1, (REGISTERS + VARIABLES, 2))
    expected = with_tape(block, arrays, unchanged)
    forms = {
        "eager with functions": with_tape(block, arrays, hilt.function),
        "function": with_tape(block, arrays, hilt.function, forward=hilt.function),
        "tape in function": with_tape(block, arrays, hilt.function, whole=hilt.function),
        "graph": in_graph(block, arrays),
    }
    for form, actual in forms.items():
        assert_close(actual, expected, 1e-10, form)
