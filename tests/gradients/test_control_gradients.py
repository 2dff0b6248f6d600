"""Gradients through `cond` and `while_loop`, and through the effects and random draws in them."""

import numpy as np
import pytest
from forms import FORMS, check_first_order, check_second_order, floats, taped

import hilt

X, W = floats(3, low=0.2, high=1), floats(3, seed=1)


def repeat(count, step, *first, shapes=None):
    invariants = shapes and [[], *shapes]
    return hilt.while_loop(
        lambda i, *_: i < count, lambda i, *xs: [i + 1, *step(*xs)], [0, *first], invariants
    )[1:]


def one_sided(x, w):
    return hilt.cond(x[0] > 0, lambda: hilt.exp(x * w) * x, lambda: w)


def nested(x, w):
    def inner():
        y = hilt.tanh(x * w)
        return hilt.cond(w[0] > 0, lambda: y * y * w, lambda: hilt.sin(y) + x) * y

    return hilt.cond(x[0] > 0, inner, lambda: hilt.cond(w[0] > 0, lambda: x, lambda: hilt.cos(x * w)))


def several_results(x, w):
    a, _, count, b = hilt.cond(x[0] > 0, lambda: (x * w, x, 2, w), lambda: (x, x * x, 3, x))
    return a * b * hilt.cast(count, x.dtype)


def other_shapes(x, w):
    return hilt.cond(x[0] > 0, lambda: hilt.square(hilt.concat([x, w], 0)), lambda: x[:2] * w[0])


def guarded(x, w):
    return hilt.cond(x[0] > 0, lambda: hilt.sqrt(x) * w, lambda: hilt.log(-x))


def chained(x, w):
    y = one_sided(x, w)
    return hilt.cond(w[0] > 0, lambda: hilt.tanh(y) * x, lambda: hilt.sin(y))


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)], ids=str)
@pytest.mark.parametrize("fn", [one_sided, nested, several_results, other_shapes, guarded, chained])
def test_cond(fn, signs):
    inputs = [X * signs[0], np.abs(W) * signs[1] / 2]
    check_first_order(fn, inputs)
    check_second_order(fn, inputs)


def recurrence(x, w):
    return repeat(3, lambda y: [hilt.tanh(y * w + x)], x)[0]


def never(x, w):
    return repeat(0, lambda y: [y * w], x)[0]


def swapping(x, w):
    return repeat(4, lambda a, b, c: [b, c, hilt.sin(a) * b], x, w, x)[0]


def overwritten(x, w):
    return hilt.add_n(repeat(2, lambda a, b, c: [w, b, hilt.ones_like(c)], x, x, w))


def until_large(x, w):
    return hilt.while_loop(lambda y: hilt.reduce_sum(y) < 9, lambda y: [y * 1.5 + w * w / 9], [x])[0]


def limited(x, w):
    return hilt.while_loop(lambda y: True, lambda y: [hilt.sin(y * w)], [x], maximum_iterations=3)[0]


def loop_in_loop(x, w):
    def body(i, y):
        return i + 1, repeat(i, lambda z: [hilt.sin(z * w) + y], x)[0]

    return hilt.while_loop(lambda i, _: i < 4, body, [0, x])[1]


def cond_in_loop(x, w):
    def body(i, y):
        return i + 1, hilt.cond(hilt.equal(i % 2, 0), lambda: hilt.sin(y * w), lambda: y * y + x[i % 3])

    return hilt.while_loop(lambda i, _: i < 5, body, [0, x])[1]


def loop_in_cond(x, w):
    taken = hilt.cond(x[0] > 0, lambda: recurrence(x, w) * x, lambda: swapping(x, w))
    return hilt.cond(x[0] < 0, lambda: recurrence(taken, w), lambda: taken * w)


def growing(x, w):
    return repeat(2, lambda y: [hilt.concat([hilt.sin(y), w * y[0]], 0)], x, shapes=[[None]])[0]


def call_in_loop(x, w):
    step = hilt.function(lambda y: hilt.tanh(y * w))
    return repeat(3, lambda y: [step(y) + step(x)], x)[0]


def gradient_in_loop(x, w):
    slope = taped(lambda y: hilt.sin(y * w))
    return repeat(3, lambda y: [y - slope(y)[0] / 4], x)[0]


@pytest.mark.parametrize(
    "fn",
    [
        *[recurrence, never, swapping, overwritten, until_large, limited, growing],
        *[loop_in_loop, cond_in_loop, loop_in_cond, call_in_loop, gradient_in_loop],
    ],
)
def test_loop(fn):
    check_first_order(fn, [X, W])


def test_second_gradient_of_a_loop_is_refused():
    loop = hilt.function(recurrence)
    with pytest.raises(hilt.errors.UnimplementedError, match="second gradient"):
        taped(lambda x, w: taped(loop)(x, w)[0])(hilt.constant(X), hilt.constant(W))


def with_variable(form, fn, initial):
    """Returns `fn(v)`, the gradient of its sum by `v`, and `v` afterwards."""

    def differentiated(forward):
        with hilt.GradientTape() as tape:
            y = forward(v)
        return y, tape.gradient(y, v)

    if form in ("graph", "unknown sizes"):
        with hilt.Graph().as_default() as graph:
            v = hilt.Variable(initial, shape=None if form == "graph" else [None] * np.ndim(initial))
            y = hilt.function(fn)(v)
            (dv,) = hilt.gradients(y, v)
        with hilt.Session(graph) as sess:
            sess.run(v.initializer)
            return *sess.run([y, dv]), sess.run(v)
    v = hilt.Variable(initial)
    run = hilt.function(differentiated) if form == "tape in function" else differentiated
    y, dv = run(hilt.function(fn) if form == "function" else fn)
    return y.numpy(), dv.numpy(), v.numpy()


@pytest.mark.parametrize("form", FORMS)
class TestEffects:
    def test_gradient_uses_the_value_that_was_read(self, form):
        def fn(v):
            y = v * v
            v.assign([10.0])
            return y * v

        assert with_variable(form, fn, [3.0]) == (90, 2 * 3 * 10 + 9, 10)

    @pytest.mark.parametrize(("initial", "expected"), [(3.0, (12, 7, 4)), (-3.0, (1, 0, -3))])
    def test_variable_changed_in_a_branch(self, form, initial, expected):
        def fn(v):
            def then():
                before = v.read_value()
                v.assign_add([1.0])
                return before * v

            return hilt.cond(v[0] > 0, then, lambda: hilt.ones([1])) + v * 0

        assert with_variable(form, fn, [initial]) == expected

    def test_variable_changed_in_a_loop(self, form):
        def fn(v):
            def step(y):
                y = y * v
                v.assign_add([1.0])
                return [y]

            return repeat(3, step, hilt.ones([1]))[0]

        assert with_variable(form, fn, [2.0]) == (24, 12 + 8 + 6, 5)

    def test_variable_that_decides_when_nested_loops_end(self, form):
        def fn(v):
            def grow(y):
                y = y * v
                v.assign_add([1.0])
                return [y]

            def step(y):
                limit = v[0] + 2
                return hilt.while_loop(lambda _: v[0] < limit, grow, [y])

            return repeat(2, step, hilt.ones([1]))[0]

        assert with_variable(form, fn, [1.0]) == (24, 24 + 12 + 8 + 6, 5)

    def test_variable_changed_in_the_condition(self, form):
        def fn(v):
            return hilt.while_loop(lambda _: v.assign_add([1.0])[0] < 5, lambda y: [y * v], [hilt.ones([1])])[
                0
            ]

        assert with_variable(form, fn, [1.0]) == (24, 12 + 8 + 6, 5)

    @pytest.mark.parametrize(
        "fn",
        [
            pytest.param(lambda v: hilt.nn.dropout(v, 0.5), id="dropout"),
            pytest.param(lambda v: hilt.nn.dropout(v, 0.5, [1, None], seed=3), id="shared mask"),
            pytest.param(lambda v: hilt.random.normal([8, 32], 0.0, v), id="deviation"),
            pytest.param(
                lambda v: hilt.cond(v[0, 0] > 0, lambda: hilt.nn.dropout(v, 0.5), v.value), id="cond"
            ),
            pytest.param(lambda v: repeat(2, lambda y: [hilt.nn.dropout(y, 0.25)], v * 1)[0], id="loop"),
            pytest.param(
                lambda v: repeat(3, lambda y: [y + v * hilt.random.uniform([8, 32])], v * 1)[0], id="draws"
            ),
            pytest.param(
                lambda v: repeat(
                    2, lambda y: repeat(2, lambda z: [z * (1 + hilt.random.uniform([8, 32]))], y), v * 1
                )[0],
                id="nested loops",
            ),
        ],
    )
    def test_gradient_uses_the_same_draws(self, form, fn):
        """Each result is its draws times a variable of ones, so it is its own gradient."""
        y, dv, _ = with_variable(form, fn, np.ones((8, 32), np.float32))
        assert len(np.unique(y)) > 1
        np.testing.assert_allclose(dv, y, rtol=1e-6)
