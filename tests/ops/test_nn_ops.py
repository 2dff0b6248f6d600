"""Softmax, bias, convolution, pooling and top-k against TensorFlow."""

import itertools

import numpy as np
from samples import FLOATS, INF, NAN, NUMBERS, array, data, uniform
from tf_oracle import Arg, Case, call, check, each, op

SOFTMAX = {"nn.softmax": {"ulps": 16}, "nn.log_softmax": {"ulps": 4, "atol": 8}}


def softmax_cases():
    for name, options in SOFTMAX.items():
        for axis in [None, 0, 1, -1, -2]:
            yield call(name, uniform((3, 4, 5)), axis, options=options)
        for dtype in FLOATS:
            yield call(name, uniform((3, 7), dtype, -1, 1), options=options)
        for shape in [(1,), (5, 1), (0, 3), (301, 257), (2, 1031)]:
            yield call(name, uniform(shape), options=options)
        yield call(name, uniform((257, 67)), 0, options=options)
        rows = array([[1e4, 1e4 + 1, 0], [-1e4, -1e4, -1e4], [0, -INF, 1], [3e38, 0, -1e30]])
        yield Case(f"{name}-stable", op(name), rows, **options)
        yield Case(f"{name}-nan", op(name), array([[0, NAN, 1], [-INF] * 3, [1, 2, 3]]), **options)


@each(softmax_cases())
def test_softmax(case):
    check(case)


def bias_and_top_k_cases():
    for dtype in NUMBERS:
        yield call("nn.bias_add", data((2, 3), dtype), data((3,), dtype))
        yield call("nn.top_k", data((3, 37), dtype), 5)  # full of ties, which go to the first
    for shape in [(2, 3, 4), (2, 3, 4, 5), (0, 3, 2), (9, 67, 131)]:
        yield call("nn.bias_add", data(shape), data(shape[-1:]), "NHWC")
        yield call("nn.bias_add", data(shape), data(shape[1:2]), "NCHW")
    for shape, k in [((7,), 0), ((7,), 1), ((7,), 7), ((2, 3, 9), 4), ((0, 5), 2), ((9, 5003), 50)]:
        yield call("nn.top_k", uniform(shape), Arg(k))
    yield call("nn.top_k", data((2, 37)))
    yield call("nn.top_k", array([1, -INF, INF, 0, INF]), 5)
    yield Case("top_k-fields", lambda m, x: [m.nn.top_k(x, 2).values, m.nn.top_k(x, 2).indices], data((5,)))


@each(bias_and_top_k_cases())
def test_bias_add_and_top_k(case):
    check(case)


def channels_first(value, rank):
    """A per-dimension argument in channels-first order. Shorter forms list only spatial dimensions."""
    return [value[0], value[-1], *value[1:-1]] if isinstance(value, list) and len(value) == rank else value


def both_formats(name, x, *operands, options=None, **kwargs):
    """TensorFlow's portable CPU kernels are channels-last, so they are the reference for both formats."""
    yield call(name, x, *operands, options=options, **kwargs)
    rank = x.ndim
    to_first, to_last = channels_first(list(range(rank)), rank), [0, *range(2, rank), 1]

    def reference(m, x, *operands):
        return m.transpose(op(name, **kwargs)(m, m.transpose(x, to_last), *operands), to_first)

    yield call(
        name,
        x.transpose(to_first),
        *operands,
        data_format="NCHW" if rank == 4 else "NCW",
        options={**(options or {}), "reference": reference},
        **{key: channels_first(value, rank) for key, value in kwargs.items()},
    )


def explicit(top, bottom, left, right):
    return [[0, 0], [top, bottom], [left, right], [0, 0]]


def conv_cases():
    x, w = data((2, 9, 8, 3)), data((3, 2, 3, 5))
    for padding in ["SAME", "VALID", explicit(1, 2, 3, 0)]:
        for strides in [1, 2, [2, 3], [1, 4, 1, 1]]:
            yield from both_formats("nn.conv2d", x, w, strides=strides, padding=padding)
        for strides, dilations in [(1, 2), (1, [1, 3, 2, 1]), (2, [2, 3])]:
            yield from both_formats("nn.conv2d", x, w, strides=strides, padding=padding, dilations=dilations)
    for x_shape, w_shape, strides, padding in [
        ((2, 5, 6, 7), (1, 1, 7, 19), 1, "VALID"),
        ((2, 5, 6, 7), (1, 1, 7, 19), 2, "SAME"),
        ((2, 4, 5, 3), (4, 5, 3, 2), 1, "VALID"),
        ((1, 2, 2, 3), (5, 5, 3, 2), 1, "SAME"),
        ((1, 1, 1, 4), (3, 3, 4, 2), 2, "SAME"),
        ((0, 5, 5, 3), (3, 3, 3, 2), 1, "SAME"),
        ((2, 33, 35, 37), (3, 3, 37, 41), 1, "SAME"),
        ((1, 65, 63, 3), (7, 7, 3, 32), 2, "SAME"),
        ((2, 7, 6, 6), (3, 3, 3, 4), 1, "SAME"),  # two groups
        ((2, 7, 6, 12), (2, 3, 4, 51), 2, "VALID"),  # three groups
        ((2, 9, 9, 19), (3, 3, 1, 19), 1, "SAME"),  # depthwise
        ((1, 9, 9, 4), (3, 3, 1, 8), 2, "SAME"),  # depthwise, two filters a channel
    ]:
        yield from both_formats("nn.conv2d", data(x_shape), data(w_shape), strides=strides, padding=padding)
    for dtype in [*FLOATS, "int32"]:
        yield call("nn.conv2d", data((1, 5, 5, 2), dtype), data((2, 2, 2, 3), dtype), 1, "SAME")
    positive = uniform((1, 9, 9, 8), low=0), uniform((3, 3, 8, 5), low=0)
    yield call("nn.conv2d", *positive, 1, "SAME", options={"ulps": 16})
    yield Case(
        "conv2d-constant-filter-bias-relu",
        lambda m, x: m.nn.relu(m.nn.bias_add(m.nn.conv2d(x, w, 1, "SAME"), data((5,)))),
        x,
    )

    for padding, (stride, dilations) in itertools.product(
        ["SAME", "VALID"], [(1, 1), (2, 1), (3, 1), (1, 3)]
    ):
        inputs = data((2, 17, 3)), data((4, 3, 5))
        yield from both_formats("nn.conv1d", *inputs, stride=stride, padding=padding, dilations=dilations)
    for x_shape, w_shape, stride, padding in [
        ((1, 640, 1), (256, 1, 258), 128, "VALID"),
        ((4, 4, 129), (3, 129, 128), 1, "SAME"),
        ((1, 1, 64), (3, 64, 128), [1], "SAME"),
        ((2, 11, 6), (3, 2, 9), [1, 2, 1], "SAME"),
        ((1, 3001, 5), (5, 5, 7), 1, "SAME"),
    ]:
        yield from both_formats("nn.conv1d", data(x_shape), data(w_shape), stride=stride, padding=padding)


@each(conv_cases())
def test_convolution(case):
    check(case)


def pool_cases():
    x = data((2, 9, 8, 3)) - np.float32(3)  # negative, so that padding with zeros would show
    windows = [(1, 1), (2, 2), (3, 1), (3, 2), (2, 3), ([2, 3], [1, 2]), ([1, 9, 8, 1], [1, 1, 1, 1])]
    for name, options in [("nn.max_pool2d", {}), ("nn.avg_pool2d", {"ulps": 2})]:
        for padding, (ksize, strides) in itertools.product(["SAME", "VALID"], windows):
            yield from both_formats(name, x, ksize=ksize, strides=strides, padding=padding, options=options)
        for shape in [(1, 2, 2, 1), (0, 4, 4, 2), (3, 45, 47, 19)]:
            yield from both_formats(name, data(shape), ksize=3, strides=2, padding="SAME", options=options)
        for dtype in FLOATS:
            yield call(name, data((1, 4, 6, 2), dtype), 2, 2, "VALID")
    yield from both_formats("nn.max_pool2d", x, ksize=3, strides=2, padding=explicit(1, 2, 0, 1))
    for dtype in ["int8", "uint8", "int32", "int64"]:
        yield call("nn.max_pool2d", data((1, 5, 5, 2), dtype), 2, 2, "SAME")


@each(pool_cases())
def test_pooling(case):
    check(case)
