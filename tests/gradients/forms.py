"""Runs a function of arrays in each of Hilt's forms, and differentiates it there."""

import zlib

import numpy as np

import hilt

FORMS = ["eager", "function", "tape in function", "graph", "unknown sizes"]


def floats(*shape, low=-2.0, high=2.0, seed=0):
    rng = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    return np.asarray(rng.uniform(low, high, shape))


def taped(fn, module=hilt):
    """The function that gives the gradients of the sum of `fn` by each argument."""

    def gradients(*xs):
        with module.GradientTape() as tape:
            tape.watch(xs)
            y = fn(*xs)
        return tape.gradient(y, list(xs), unconnected_gradients="zero")

    return gradients


def symbolic(fn):
    """The same, in a graph."""
    return lambda *xs: hilt.gradients(fn(*xs), list(xs), unconnected_gradients="zero")


def differentiate(form, fn):
    if form in ("graph", "unknown sizes"):
        return symbolic(fn)
    if form == "tape in function":
        return hilt.function(taped(fn))
    return taped(hilt.function(fn) if form == "function" else fn)


def evaluate(form, fn, inputs):
    """The values of the list that `fn` gives."""
    if form not in ("graph", "unknown sizes"):
        return [np.asarray(y) for y in fn(*map(hilt.constant, inputs))]
    with hilt.Graph().as_default() as graph:
        xs = [hilt.placeholder(x.dtype, x.shape if form == "graph" else [None] * x.ndim) for x in inputs]
        ys = fn(*xs)
    with hilt.Session(graph) as sess:
        return [np.asarray(y) for y in sess.run(ys, dict(zip(xs, inputs, strict=True)))]


def finite_differences(fn, inputs, step=1e-5):
    """Central differences of the sum of `fn`, which runs eagerly."""

    def total(index, position, change):
        moved = [x.copy() for x in inputs]
        moved[index][position] += change
        return np.sum(fn(*map(hilt.constant, moved)).numpy())

    found = [np.zeros_like(x) for x in inputs]
    for index, dx in enumerate(found):
        for position in np.ndindex(dx.shape):
            dx[position] = (total(index, position, step) - total(index, position, -step)) / (2 * step)
    return found


def assert_close(actual, expected, tolerance, note=""):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True, err_msg=note)


def weighted(y):
    """A scalar to which each element of `y` adds in its own way, and not linearly."""
    flat = hilt.reshape(y, [-1])
    phases = hilt.cast(hilt.range(hilt.size(flat)), flat.dtype)
    return hilt.reduce_sum(hilt.sin(flat * 0.5 + phases))


def check_first_order(fn, inputs):
    def loss(*xs):
        return weighted(fn(*xs))

    expected = finite_differences(loss, inputs)
    for form in FORMS:
        assert_close(evaluate(form, differentiate(form, loss), inputs), expected, 1e-6, form)


def check_second_order(fn, inputs):
    def slope(form):
        first = differentiate(form, lambda *xs: weighted(fn(*xs)))
        return lambda *xs: hilt.add_n([weighted(dx) for dx in first(*xs)])

    expected = finite_differences(slope("eager"), inputs)
    for form in FORMS:
        second = differentiate("eager" if form == "function" else form, slope(form))
        assert_close(evaluate(form, second, inputs), expected, 1e-6, form)
