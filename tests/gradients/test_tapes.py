"""What tapes and `gradients` watch and give, around and inside functions."""

import numpy as np
import pytest
from forms import taped

import hilt
from hilt import errors

both_forms = pytest.mark.parametrize("wrap", [lambda fn: fn, hilt.function], ids=["eager", "function"])


def numbers(tensors):
    return [None if tensor is None else tensor.numpy().tolist() for tensor in tensors]


@pytest.mark.parametrize(("inner", "expected"), [(0, [75, 30, None]), (1, [45, 9, 15])])
def test_variables_of_nested_functions(inner, expected):
    variables = [hilt.Variable(5.0), hilt.Variable(3.0)]
    g = hilt.function(lambda x: variables[inner] * x)
    f = hilt.function(lambda x: g(variables[0] * x))
    for _ in range(2):
        with hilt.GradientTape() as tape:
            y = f(hilt.constant(3.0))
        assert numbers([y, *tape.gradient(y, variables)]) == expected


@pytest.mark.parametrize("traced", [(), (0,), (1,), (0, 2), (0, 1, 2, 3, 4)], ids=str)
def test_higher_orders(traced):
    square = hilt.function(lambda x: x * x)

    def fn(x):
        return hilt.cond(x > 0, lambda: square(square(x)) * x, lambda: x)

    found = []
    for order in range(5):
        fn = hilt.function(fn) if order in traced else fn
        found.append(float(fn(hilt.constant(2.0))))
        fn = (lambda first: lambda x: first(x)[0])(taped(fn))
    assert found == [32, 80, 160, 240, 240]


@both_forms
def test_second_order_by_a_variable_that_has_changed(wrap):
    v = hilt.Variable(2.0)
    with hilt.GradientTape() as outer:
        with hilt.GradientTape() as inner:
            y = wrap(lambda: v * v * v)()
        v.assign(100.0)
        slope = inner.gradient(y, v)
    assert numbers([slope, outer.gradient(slope, v)]) == [12, 12]


def test_outer_tape_sees_a_gradient_inside_a_function():
    v = hilt.Variable(2.0)

    @hilt.function
    def slope():
        with hilt.GradientTape() as tape:
            y = v * v * v
        return tape.gradient(y, v)

    with hilt.GradientTape() as tape:
        y = slope()
    assert numbers([y, tape.gradient(y, v)]) == [12, 12]


def test_each_call_keeps_its_own_reads_and_draws():
    v, x = hilt.Variable(1.0), hilt.ones([64])
    fn = hilt.function(lambda x: hilt.nn.dropout(x, 0.5) * v.assign_add(1.0))
    with hilt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        ys = [fn(x), fn(x)]
    assert numbers(tape.gradient(y, x) for y in ys * 2) == numbers(ys * 2)
    assert float(v) == 3


@both_forms
def test_arguments_captures_and_results_that_are_one_tensor(wrap):
    x = hilt.constant(3.0)
    with hilt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        results = wrap(lambda a, b: (a, a, x, hilt.stop_gradient(a), *[a * b * x] * 2))(x, x)
    assert numbers(tape.gradient(y, x) for y in results) == [1, 1, 1, None, 27, 27]
    assert float(tape.gradient(results, x)) == 57


@both_forms
def test_unconnected_sources(wrap):
    x, unused, unwatched, count = hilt.constant(2.5), hilt.ones([2]), hilt.constant(3.0), hilt.constant(2)
    frozen, floored = hilt.Variable(1.0, trainable=False), hilt.Variable([1.5])
    fn = wrap(lambda a, b, c, n: a * c * frozen * hilt.cast(n, a.dtype) * hilt.floor(floored))
    with hilt.GradientTape(persistent=True) as tape:
        tape.watch([x, unused, count])
        y = fn(x, unused, unwatched, count)
    sources = [x, unused, unwatched, count, frozen, floored]
    assert numbers(tape.gradient(y, sources)) == [6, None, None, None, None, None]
    assert numbers(tape.gradient(y, sources, unconnected_gradients="zero")) == [6, [0, 0], 0, 0, 0, [0]]


@both_forms
def test_watching_variables_by_hand(wrap):
    a, b = hilt.Variable(2.0, trainable=False), hilt.Variable(3.0)
    with hilt.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(a)
        y = wrap(lambda: a * b)()
    assert numbers(tape.gradient(y, [a, b])) == [3, None]


@both_forms
@pytest.mark.parametrize(("first", "expected"), [(True, [4, 0]), (False, [0, 6])])
def test_gradient_through_a_chosen_handle(wrap, first, expected):
    a, b = hilt.Variable(2.0), hilt.Variable(3.0)

    @wrap
    def fn(first):
        handle = hilt.cond(first, lambda: a.handle, lambda: b.handle)
        return hilt.square(hilt.read_variable_op(handle, hilt.float32))

    with hilt.GradientTape() as tape:
        tape.watch([a, b])
        y = fn(hilt.constant(first))
    assert numbers(tape.gradient(y, [a, b], unconnected_gradients="zero")) == expected


@both_forms
def test_only_the_block_is_recorded(wrap):
    @wrap
    def fn(x):
        with hilt.GradientTape() as tape:
            early = x * x
            tape.watch(x)
            y = early * x
        late = y * x
        with tape:
            z = y + late
        return tape.gradient(z, x)

    assert float(fn(hilt.constant(3.0))) == 9


@both_forms
def test_intermediate_and_repeated_sources(wrap):
    @wrap
    def fn(x):
        with hilt.GradientTape() as tape:
            tape.watch(x)
            y = x * x
            z = y * y
        return tape.gradient(z, {"x": [x, x], "y": y, "z": z})

    found = fn(hilt.constant(2.0))
    assert numbers([*found["x"], found["y"], found["z"]]) == [32, 32, 8, 1]


def test_output_gradients():
    x = hilt.constant([1.0, 2.0])
    with hilt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, z = x * x, x * 3
    assert numbers([tape.gradient(y, x, [10.0, 100.0])]) == [[20, 400]]
    assert numbers([tape.gradient([y, z], x, [None, np.float32([10, 100])])]) == [[32, 304]]
    assert numbers([tape.gradient({"z": z, "y": y}, x, {"y": x * 0, "z": x})]) == [[3, 6]]
    with pytest.raises(errors.InvalidArgumentError):
        tape.gradient(y, x, [1.0, 2.0, 3.0])


def test_misuse():
    v = hilt.Variable(1.0)
    with hilt.GradientTape() as tape:
        y = v * 2
        with pytest.raises(ValueError, match="already recording"), tape:
            pass
        with pytest.raises(ValueError, match="tensor or a variable"):
            tape.watch(1.0)
    assert float(tape.gradient(y, v)) == 2
    with pytest.raises(RuntimeError, match="persistent"):
        tape.gradient(y, v)
    with pytest.raises(RuntimeError, match="GradientTape"):
        hilt.gradients(y, v)


def test_gradients_in_a_graph():
    with hilt.Graph().as_default() as graph:
        x, unused, v = hilt.placeholder(hilt.float32, []), hilt.ones([2]), hilt.Variable(5.0)
        y = x * v
        z = y * x
        assert hilt.gradients(z, [unused]) == hilt.gradients(hilt.stop_gradient(z), x) == [None]
        found = [
            hilt.gradients(z, [x, v, y]),
            hilt.gradients(z, [x, y], stop_gradients=y),
            hilt.gradients([y, z], x, grad_ys=[100.0, None]),
        ]
        (zeros,) = hilt.gradients(z, unused, unconnected_gradients="zero")
    with hilt.Session(graph) as sess:
        sess.run(v.initializer)
        assert sess.run(found, {x: 3}) == [[30, 9, 3], [15, 3], [530]]
        assert sess.run(zeros).tolist() == [0, 0]


def test_tape_in_a_sessions_context():
    with hilt.Graph().as_default() as graph:
        v = hilt.Variable(3.0)
    with hilt.Session(graph) as sess, hilt.Context.from_session(sess):
        sess.run(v.initializer)
        with hilt.GradientTape() as tape:
            y = hilt.function(lambda: v * v)() * v
        assert float(tape.gradient(y, v)) == 27


def within(place, fn):
    """Returns the scalar that `fn` gives there."""
    if place == "cond":
        return hilt.cond(hilt.constant(True), fn, lambda: hilt.constant(0.0))
    if place == "while_loop":
        return hilt.while_loop(lambda _: True, lambda _: [fn()], [0.0], maximum_iterations=1)[0]
    return hilt.function(fn)()


every_place = pytest.mark.parametrize("place", ["cond", "while_loop", "function"])


@every_place
def test_gradients_follow_what_was_captured(place):
    @hilt.function
    def fn(x):
        y = x * x
        return within(place, lambda: hilt.gradients(y * x, x)[0])

    assert float(fn(hilt.constant(3.0))) == 27


@pytest.mark.parametrize(
    "use",
    [lambda tape, x, y: tape.watch(x) or y, lambda tape, x, y: tape.gradient(y, x)],
    ids=["watch", "gradient"],
)
@both_forms
@every_place
def test_a_tape_is_right_or_refused_further_in(wrap, place, use):
    @wrap
    def fn(x):
        with hilt.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        return within(place, lambda: use(tape, x, y))

    if place == "function" or (place == "while_loop" and wrap is hilt.function):
        with pytest.raises(errors.UnimplementedError, match="outside of"):
            fn(hilt.constant(2.0))
    else:
        assert float(fn(hilt.constant(2.0))) == 4


def test_a_tape_refuses_a_target_that_it_has_not_seen_leave_a_branch():
    @hilt.function
    def fn(x):
        with hilt.GradientTape() as tape:
            tape.watch(x)
            return within("cond", lambda: tape.gradient(x * x, x))

    with pytest.raises(errors.UnimplementedError, match="in a branch"):
        fn(hilt.constant(3.0))


def test_variable_as_the_target():
    v = hilt.Variable(2.0)
    with hilt.GradientTape() as tape:
        tape.watch(v)
    assert numbers([tape.gradient(v, v)]) == [1]
