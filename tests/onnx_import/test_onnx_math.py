"""ONNX's elementwise ops, casts, reductions and products against onnxruntime."""

import itertools
import math

import ml_dtypes
import numpy as np
from onnx import TensorProto
from onnx_oracle import (
    EVERY,
    FLOATS,
    INF,
    NAN,
    NUMBERS,
    SIGNED,
    Case,
    arg,
    array,
    check,
    check_invalid,
    data,
    each,
    onnx_type,
    run_reference,
    uniform,
)

SPECIAL = array([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -2.5, 100, -100])
BROADCASTS = [((), ()), ((2, 3), ()), ((), (5,)), ((4, 1, 3), (2, 1)), ((0, 3), (1, 3)), ((3, 67), (67,))]


def nonzero(values):
    return np.where(values == 0, values.dtype.type(3), values)


def unary_cases():
    for op, dtypes in [("Neg", FLOATS + SIGNED), ("Abs", NUMBERS), ("Relu", FLOATS + SIGNED)]:
        yield from (Case(op, data((3, 7), dtype)) for dtype in dtypes)
        yield Case(op, SPECIAL)
    for op in ["Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Tanh"]:
        low = 0.01 if op in ("Sqrt", "Log") else -4
        for dtype in FLOATS:
            x = uniform((3, 37), dtype, low, 4)
            if (op, dtype) == ("Erf", "float64"):  # onnx's evaluator has only single precision here.
                yield Case(op, x, ulps=8, oracle=lambda _, feeds: [np.vectorize(math.erf)(feeds["x0"])])
            else:
                yield Case(op, x, ulps=8)
        yield from (Case(op, x, ulps=8) for x in [SPECIAL, array(0.5), data((0, 2))])
    yield Case("Not", data((3, 7), "bool"))
    yield from (Case("Identity", data((2, 3), dtype)) for dtype in EVERY)


@each(unary_cases())
def test_unary(case):
    check(case)


def binary_cases():
    for op in ["Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater"]:
        ulps = int(op == "Div")
        for dtype in NUMBERS:  # Integer division rounds towards zero, and unsigned subtraction wraps.
            yield Case(op, data((5, 7), dtype), nonzero(data((7,), dtype)), ulps=ulps)
        for a, b in BROADCASTS:
            yield Case(op, data(a), nonzero(data(b, seed=1)), ulps=ulps)
        yield Case(op, SPECIAL[:, None], SPECIAL, ulps=ulps)
        yield Case(op, array([2**60 + 1, -(2**60) - 1, 2**60], "int64"), array([3, 3, 1], "int64"))
    yield Case("Equal", array([2**60, 2**32], "int64"), array([2**60 + 1, 0], "int64"))
    for op in ["And", "Or", "Equal"]:
        yield from (Case(op, data(a, "bool"), data(b, "bool", 1)) for a, b in BROADCASTS)
    for dtype in EVERY:
        yield Case("Where", data((4, 1), "bool"), data((4, 5), dtype), data((5,), dtype))
    yield Case("Where", array([1, 0, 0], "bool"), data((3, 3)), array(NAN))
    yield Case("Where", array(False, "bool"), data((2, 1)), data((3,)))


def pow_cases():
    for dtype in FLOATS:
        yield Case("Pow", uniform((3, 7), dtype, 0.1, 3), uniform((7,), dtype, -2, 2), ulps=16)
    for exponent in [0, 1, 2, 3, 0.5, -1, -0.5]:
        yield Case("Pow", data((3, 7)), arg(exponent, "float32"), ulps=8)
    yield Case("Pow", data((5,)), arg([[2]], "float32"))
    # The result has the base's dtype, whatever the exponent's.
    for base, exponent in itertools.product(["float32", "float64", "int32", "int64"], repeat=2):
        yield Case("Pow", data((5, 1), base), array([0, 1, 2, 3], exponent), ulps=8)
    yield Case("Pow", array([2, 10, 17], "int32"), array(0.5))
    yield Case("Pow", array([2, -2, 0.5]), array(-3, "int64"), ulps=8)
    yield Case("Pow", data((5,)), array(3, "uint8"), ulps=8)
    yield Case("Pow", array([3], "int64"), array([39], "int64"), oracle=run_reference)


@each([*binary_cases(), *pow_cases()])
def test_binary(case):
    check(case)


def cast_cases():
    for source, target in itertools.product(EVERY, repeat=2):
        x = array([0, 1, 2.75, 0.5, 100, *([-1.75, -100] if source[0] != "u" and target[0] != "u" else [])])
        yield Case("Cast", x.astype(source), to=onnx_type(target))
    yield Case("Cast", SPECIAL, to=TensorProto.BOOL)
    yield Case("Cast", array([200, -129, 2**32 + 5], "int64"), to=TensorProto.INT8)
    yield Case("Cast", array([256, 2**32, 0], "int64"), to=TensorProto.BOOL)
    yield Case("Cast", array([1e300, -1e300, NAN, 1 / 3], "float64"), to=TensorProto.FLOAT)
    yield Case("Cast", array([1e5, 2049, 2051, 1 / 3]), to=TensorProto.FLOAT16)
    yield Case("Cast", uniform((9,)), to=TensorProto.BFLOAT16, oracle=run_reference)
    yield Case("Cast", uniform((9,), ml_dtypes.bfloat16), to=TensorProto.FLOAT, oracle=run_reference)


@each(cast_cases())
def test_cast(case):
    check(case)


def reductions(op, x, axes, **options):
    """The axes are an attribute up to opset 17 and an operand from 18; for ReduceSum, always an operand."""
    if axes is None:
        yield Case(op, x, **options)
        return
    yield Case(op, x, arg(axes), **options)
    if op != "ReduceSum" and axes and "noop_with_empty_axes" not in options:
        yield Case(op, x, axes=axes, **options)


def reduction_cases():
    x = data((3, 4, 5))
    for op in ["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"]:
        ulps = 2 if op == "ReduceMean" else 0
        for axes, keep in itertools.product([None, [], [1], [-1], [2, 0]], [{}, {"keepdims": 0}]):
            yield from reductions(op, x, axes, ulps=ulps, **keep)
        for axes in [None, [], [1]]:
            yield from reductions(op, x, axes, ulps=ulps, noop_with_empty_axes=1, keepdims=0)
        narrow = ["int8", "uint8"] if op in ("ReduceMax", "ReduceMin") else []
        for dtype in ["float16", "float64", "int32", "int64", "uint32", "uint64", *narrow]:
            yield from reductions(op, data((9, 7), dtype), [1], ulps=ulps)
        yield from reductions(op, data((67, 131)), [0], ulps=ulps, keepdims=1)
        yield from reductions(op, data((0, 3)), [1])
        yield from reductions(op, array(2.5), None)
        if op != "ReduceMean":
            yield from reductions(op, data((2, 0)), [1])


def softmax_cases():
    yield from (Case("Softmax", uniform((3, 4, 5)), ulps=8, axis=axis) for axis in [0, 1, 2, -1, -3])
    yield from (Case("Softmax", uniform((3, 4, 5), dtype), ulps=8) for dtype in FLOATS)
    yield from (Case("Softmax", uniform(shape), ulps=8) for shape in [(1,), (0, 3), (2, 1031)])
    yield Case("Softmax", array([[1e4, 1e4 + 1, 0], [-1e4] * 3, [0, -INF, 1]]), ulps=8)


@each([*reduction_cases(), *softmax_cases()])
def test_reductions(case):
    check(case)


def product_cases():
    for a, b in [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (4, 5)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
        ((0, 4), (4, 5)),
        ((3, 0), (0, 5)),
        ((1, 129), (129, 67)),
        ((37, 129), (129, 67)),
    ]:
        yield Case("MatMul", data(a), data(b, seed=1))
    for dtype in ["float16", "float64", "int32", "int64", "uint32", "uint64"]:
        yield Case("MatMul", data((3, 4), dtype), data((4, 5), dtype))
        yield Case("Gemm", data((3, 4), dtype), data((4, 5), dtype), data((5,), dtype))
    for trans_a, trans_b, m in itertools.product([0, 1], [0, 1], [1, 13]):
        a, b = data((7, m) if trans_a else (m, 7)), data((37, 7) if trans_b else (7, 37))
        yield Case("Gemm", a, b, data((37,)), transA=trans_a, transB=trans_b)
        yield Case("Gemm", a, b, data((37,)), transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)
    a, b = data((3, 4)), data((4, 5))
    yield from (Case("Gemm", a, b, data(shape), beta=0.25) for shape in [(), (1,), (1, 5), (3, 1), (3, 5)])
    yield Case("Gemm", a, b)
    yield Case("Gemm", a, b, None, alpha=3.0, beta=2.0)
    yield Case("Gemm", a, b, data((5,)), beta=0.0)
    yield Case("Gemm", a, b, data((5,)), alpha=0.0)
    yield Case("Gemm", data((0, 4)), b, data((5,)))


@each(product_cases())
def test_products(case):
    check(case)


X = data((2, 3))


@each(
    [
        Case("Add", X, data((2,))),
        Case("Add", X, data((2, 3), "float64")),
        Case("Add", X),
        Case("Less", X, data((3, 2))),
        Case("Div", array([4, 2], "int32"), array([1, 0], "int32")),
        Case("Where", data((2,), "bool"), X, X),
        Case("Cast", X),
        Case("ReduceSum", X, arg([2])),
        Case("ReduceMean", X, axes=[-3]),
        Case("Softmax", X, axis=2),
        Case("MatMul", X, X),
        Case("MatMul", X, array(1)),
        Case("MatMul", data((2, 2, 3)), data((3, 3, 2))),
        Case("Gemm", X, X),
        Case("Gemm", X, X, data((3,)), transB=1),
        Case("Gemm", data((2, 2, 3)), data((3, 2))),
    ]
)
def test_invalid(case):
    check_invalid(case)
