"""Opsets before 7. onnxruntime runs few of them, so each is compared with a later form."""

import onnx
import pytest
from onnx import TensorProto
from onnx_oracle import (
    FED,
    INF,
    Case,
    arg,
    array,
    assert_same,
    data,
    load,
    run_hilt,
    run_onnxruntime,
    uniform,
)

from hilt.errors import InvalidArgumentError, UnimplementedError

X, IMAGE = uniform((2, 3, 4, 3), low=0.5), uniform((2, 3, 4, 3))
CHANNELS = [uniform((3,), low=0.5, seed=seed) for seed in range(4)]
CONSUMED = {"consumed_inputs": [0]}
UNARY = "Abs Ceil Elu Exp Floor HardSigmoid LeakyRelu Log Neg Reciprocal Relu Sigmoid Sqrt Tanh"


def forms():
    """The last opset of a form, the form, and the same at opset 8."""
    for op in ["Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less", "And", "Or", "Xor"]:
        dtype = {"Equal": "int32", "And": "bool", "Or": "bool", "Xor": "bool"}.get(op)
        for shape, axis, later in [
            ((), None, ()),
            ((1, 1), 3, ()),
            ((3,), None, (3,)),
            ((3,), 1, (3, 1, 1)),
            ((3, 4), 1, (3, 4, 1)),
            ((2, 1), 0, (2, 1, 1, 1)),
        ]:
            a, b = (data(X.shape, dtype), data(shape, dtype)) if dtype else (X, uniform(shape, low=0.5))
            yield (
                6,
                Case(op, a, b, broadcast=1, **({} if axis is None else {"axis": axis})),
                Case(op, a, b.reshape(later)),
            )
        yield 6, Case(op, a, a[::-1].copy()), Case(op, a, a[::-1].copy())
    for op in UNARY.split():
        yield 5, Case(op, X, **CONSUMED), Case(op, X)
    for op in "Add", "Sum", "Max", "Min", "Mean":
        yield 5, Case(op, X, IMAGE, **CONSUMED), Case(op, X, IMAGE)
    yield 5, Case("Selu", IMAGE), Case("Selu", IMAGE, alpha=1.6732, gamma=1.0507)
    yield 5, Case("Clip", array([-1, INF]), min=0.0), Case("Clip", array([-1, INF]), min=0.0, max=INF)
    yield 6, Case("PRelu", IMAGE, CHANNELS[0]), Case("PRelu", IMAGE, CHANNELS[0].reshape(3, 1, 1))
    for shape in (1,), (3, 1, 1):
        yield 6, Case("PRelu", IMAGE, uniform(shape)), Case("PRelu", IMAGE, uniform(shape))
    for name in "INT32", "BOOL", "FLOAT16", "DOUBLE", "UINT64":
        yield 5, Case("Cast", X, to=name), Case("Cast", X, to=getattr(TensorProto, name))
    yield (
        6,
        Case("BatchNormalization", X, *CHANNELS, is_test=1, spatial=1),
        Case("BatchNormalization", X, *CHANNELS),
    )
    yield (
        5,
        Case("BatchNormalization", X, *CHANNELS, is_test=1, **CONSUMED),
        Case("BatchNormalization", X, *CHANNELS),
    )
    yield (
        5,
        Case("InstanceNormalization", IMAGE, *CHANNELS[:2], **CONSUMED),
        Case("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    )
    yield 6, Case("Dropout", X, is_test=1, ratio=0.3), Case("Dropout", X)
    for shape, broadcast in ((2, 4), 0), ((4,), 1):
        matrices = data((2, 3)), data((4, 3)), data(shape)
        yield 6, Case("Gemm", *matrices, transB=1, broadcast=broadcast), Case("Gemm", *matrices, transB=1)
    yield 3, Case("Concat", X, IMAGE), Case("Concat", X, IMAGE, axis=1)
    yield 4, Case("Reshape", X, shape=[0, -1], **CONSUMED), Case("Reshape", X, arg([0, -1]))
    pads = [0, 0, 1, 2, 0, 1, 0, 1]
    yield 1, Case("Pad", X, paddings=pads, value=2.0), Case("Pad", X, pads=pads, value=2.0)
    halves = {"outputs": ("y", "z"), "axis": 2}
    yield 1, Case("Split", X, array([1, 3]), **halves), Case("Split", X, split=[1, 3], **halves)
    yield 1, Case("Split", X, split=[1, 3], **halves), Case("Split", X, split=[1, 3], **halves)
    yield 5, Case("Tile", X, array(2), array(1)), Case("Tile", X, arg([1, 2, 1, 1]))
    for old, new in ("nearest", "nearest"), ("bilinear", "linear"):
        yield (
            6,
            Case("Upsample", X, height_scale=2.0, width_scale=3.0, mode=old),
            Case("Upsample", X, scales=[1.0, 1.0, 2.0, 3.0], mode=new),
        )
    yield 1, Case("LpPool", X, kernel_shape=[2, 2], p=3.0), Case("LpPool", X, kernel_shape=[2, 2], p=3)
    yield 1, Case("GlobalLpPool", X, p=1.0), Case("GlobalLpPool", X, p=1)
    pool = {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0]}
    yield 6, Case("AveragePool", X, **pool), Case("AveragePool", X, **pool)
    for op, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        given = uniform((4, 1, 3)), uniform((1, 2 * gates, 3)), uniform((1, 2 * gates, 2))
        yield 6, Case(op, *given, hidden_size=2, output_sequence=1), Case(op, *given, hidden_size=2)


@pytest.mark.parametrize(("last", "early", "later"), list(forms()), ids=str)
def test_a_form_gives_what_its_later_one_does(last, early, later):
    expected = run_onnxruntime(*later.build(8, FED))
    for opset in {1, last}:
        onnx.checker.check_model(early.build(last, FED, expected)[0])
        for mode in early.modes():
            for value, wanted in zip(run_hilt(*early.build(opset, mode)), expected, strict=True):
                assert_same(value, wanted, ulps=8)


@pytest.mark.parametrize(
    ("opset", "case", "word"),
    [
        (6, Case("Dropout", X), "is_test"),
        (6, Case("BatchNormalization", X, *CHANNELS, is_test=0), "is_test"),
        (6, Case("Add", X, CHANNELS[0], broadcast=1, axis=-1), "axis"),
        (1, Case("LpPool", X, kernel_shape=[2, 2], p=1.5), "p = 1.5"),
        (5, Case("Cast", X, to="COMPLEX64"), "COMPLEX64"),
        (5, Case("Softmax", X, **CONSUMED), "consumed_inputs"),
        (6, Case("Relu", X, **CONSUMED), "consumed_inputs"),
        (7, Case("Add", X, X, broadcast=1), "broadcast"),
    ],
    ids=str,
)
def test_what_is_refused_is_named(opset, case, word):
    proto, feeds = case.build(opset, FED)
    (entry,) = load(proto).unsupported_ops()
    assert case.op in entry
    with pytest.raises(UnimplementedError, match=word):
        run_hilt(proto, feeds)


@pytest.mark.parametrize(
    ("case", "word"),
    [
        (Case("Add", X, CHANNELS[0]), "broadcast"),
        (Case("Add", CHANNELS[0], X, broadcast=1), "broadcast"),
        (Case("Add", data((2, 1)), data((3,)), broadcast=1), "broadcast"),
        (Case("Add", X, CHANNELS[0], broadcast=1, axis=2**62), "axes"),
        (Case("Gemm", data((2, 3)), data((3, 4)), data((4,))), "broadcast"),
        (Case("Tile", X, array(1.5), array(1)), "whole"),
        (Case("Tile", X, array(2), array(4)), "range"),
    ],
    ids=str,
)
def test_invalid(case, word):
    for mode in case.modes():
        with pytest.raises(InvalidArgumentError, match=word):
            run_hilt(*case.build(1, mode))
