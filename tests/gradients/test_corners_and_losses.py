"""Where finite differences say nothing, and for the losses, TensorFlow gives the answer."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from forms import FORMS, assert_close, differentiate, evaluate, floats, taped

import hilt

INF = float("inf")
SIGNS = [-1.0, -0.0, 0.0, 1.0]
TIES = [[1.0, 3, 3], [2, 2, 2]]
HUGE = [[-1e4, 0, 1e4], [-800, -801, -802]]
ONE_HOT = [[1.0, 0, 0], [0, 1, 0]]
FLAT_IMAGE = np.ones((1, 3, 3, 1))

CORNERS = {
    "abs": (lambda m, x: m.abs(x), SIGNS),
    "sign": (lambda m, x: m.sign(x), SIGNS),
    "relu": (lambda m, x: m.nn.relu(x), SIGNS),
    "leaky_relu": (lambda m, x: m.nn.leaky_relu(x), SIGNS),
    "sqrt": (lambda m, x: m.sqrt(x), [0.0, 4, INF]),
    "rsqrt": (lambda m, x: m.math.rsqrt(x), [0.0, 4, INF]),
    "log": (lambda m, x: m.math.log(x), [0.0, -1, INF]),
    "softplus": (lambda m, x: m.nn.softplus(x), [-INF, -1e4, 0, 1e4, INF]),
    "sigmoid": (lambda m, x: m.sigmoid(x), [-INF, -1e4, 1e4, INF]),
    "tanh": (lambda m, x: m.tanh(x), [-INF, -1e4, 1e4, INF]),
    "silu": (lambda m, x: m.nn.silu(x), [-1e4, 1e4]),
    "gelu": (lambda m, x: m.nn.gelu(x) + m.nn.gelu(x, approximate=True), [-1e4, 1e4]),
    "softmax": (lambda m, x: m.nn.softmax(x)[:, 0], HUGE),
    "softmax-masked": (lambda m, x: m.nn.softmax(x)[0], [1, -INF, 2]),
    "log_softmax": (lambda m, x: m.nn.log_softmax(x)[:, 0], HUGE),
    "log_softmax-masked": (lambda m, x: m.nn.log_softmax(x)[0], [1, -INF, 2]),
    "maximum": (lambda m, x, y: m.maximum(x, y), SIGNS, 0.0),
    "minimum": (lambda m, x, y: m.minimum(x, y), SIGNS, 0.0),
    "clip": (lambda m, x, low, high: m.clip_by_value(x, low, high), [-2.0, -1, 0, 1, 2], -1.0, 1.0),
    "pow": (lambda m, x, y: m.pow(x, y), [0.0, 0, 0, -2, 2], [1.0, 2, 0.5, 3, 0]),
    "divide": (lambda m, x, y: x / y, [1.0, 0, 1], [0.0, 1, INF]),
    "floormod": (lambda m, x, y: x % y, [4.0, -4, 3, -3], [2.0, 2, -2, -2]),
    "reduce_max": (lambda m, x: m.reduce_max(x, 1), TIES),
    "reduce_min": (lambda m, x: m.reduce_min(x), [1.0, 1, 2]),
    "reduce_prod-zeros": (lambda m, x: m.reduce_prod(x, 1), [[0.0, 2, 3], [0, 0, 3]]),
    "top_k": (lambda m, x: m.nn.top_k(x, 1).values, TIES),
    "max_pool": (lambda m, x: m.nn.max_pool2d(x, 2, 1, "VALID"), FLAT_IMAGE),
    "max_pool-padded": (lambda m, x: m.nn.max_pool2d(x, 2, 2, "SAME"), FLAT_IMAGE),
    "stop_gradient": (lambda m, x: x * m.stop_gradient(x), SIGNS),
    "cast": (lambda m, x: m.cast(m.cast(x, m.float16) * 3, m.float64), SIGNS),
    "cast-integer": (lambda m, x: x * m.cast(m.cast(x, m.int32), x.dtype), [1.5, -2.5]),
}


def soft(m, labels, logits, **options):
    return m.nn.softmax_cross_entropy_with_logits(labels, logits, **options)


def sparse(labels):
    return lambda m, logits: m.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def binary(m, labels, logits):
    return m.nn.sigmoid_cross_entropy_with_logits(labels, logits)


SHARES = floats(2, 3, 4, low=0.1, high=1)
LOSSES = {
    "softmax": (soft, SHARES / SHARES.sum(-1, keepdims=True), floats(2, 3, 4)),
    "softmax-axis": (partial(soft, axis=1), SHARES / SHARES.sum(1, keepdims=True), floats(2, 3, 4)),
    "softmax-vector": (soft, [0.25, 0.75], [1.0, -2]),
    "softmax-huge": (soft, ONE_HOT, HUGE),
    "sparse": (sparse([[0, 3, 1], [2, 2, 0]]), floats(2, 3, 4)),
    "sparse-scalar": (sparse(1), floats(3)),
    "sparse-huge": (sparse([0, 1]), HUGE),
    "sparse-masked": (sparse([0]), [[1, -INF, 2]]),
    "sigmoid": (binary, SHARES, floats(2, 3, 4)),
    "sigmoid-huge": (binary, ONE_HOT, HUGE),
    "l2": (lambda m, x: m.nn.l2_loss(x), floats(2, 3)),
}


def check_gradients(fn, inputs, tolerance):
    expected = [dx.numpy() for dx in taped(partial(fn, tf), tf)(*map(tf.constant, inputs))]
    for form in FORMS:
        assert_close(
            evaluate(form, differentiate(form, partial(fn, hilt)), inputs), expected, tolerance, form
        )


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    fn, *inputs = CORNERS[name]
    check_gradients(fn, [np.array(x, np.float32) for x in inputs], 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, dtype, tolerance):
    fn, *inputs = LOSSES[name]
    inputs = [np.array(x, dtype) for x in inputs]
    expected = [fn(tf, *map(tf.constant, inputs)).numpy()]
    for form in ["eager", "graph", "unknown sizes"]:
        assert_close(evaluate(form, lambda *xs: [fn(hilt, *xs)], inputs), expected, tolerance, form)
    check_gradients(fn, inputs, tolerance)


@pytest.mark.parametrize("form", ["eager", "graph", "unknown sizes"])
@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        pytest.param(sparse([0, 3]), [floats(2, 3)], id="class too large"),
        pytest.param(sparse([0, -1]), [floats(2, 3)], id="negative class"),
        pytest.param(sparse([0]), [floats(2, 3)], id="too few labels"),
        pytest.param(sparse([[0], [1]]), [floats(2, 3)], id="labels of the logits' rank"),
        pytest.param(soft, [floats(2, 2), floats(2, 3)], id="other classes"),
        pytest.param(binary, [floats(2), floats(2, 1)], id="labels that would broadcast"),
    ],
)
def test_refused_labels(fn, inputs, form):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        fn(tf, *map(tf.constant, inputs))
    with pytest.raises(hilt.errors.InvalidArgumentError):
        evaluate(form, lambda *xs: [fn(hilt, *xs)], inputs)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        pytest.param(lambda m, x: m.where(x > 0, m.sqrt(x), x), [-1, 0, 4], id="sqrt not chosen"),
        pytest.param(lambda m, x: m.sqrt(x)[1], [0, 4], id="sqrt not used"),
        pytest.param(lambda m, x: m.math.rsqrt(x)[1], [0, 4], id="rsqrt not used"),
        pytest.param(lambda m, x: m.reduce_prod(x), [INF, 2, 3], id="infinite factor"),
        pytest.param(lambda m, x: m.reduce_prod(x) * 1e30, [1e-30, 1e-30], id="product underflows"),
        pytest.param(lambda m, x: m.reduce_prod(x), [1e30, 1e30], id="product overflows"),
    ],
)
def test_finite_gradient_beside_an_extreme_value(fn, x):
    check_gradients(fn, [np.array(x, np.float32)], 1e-6)
