"""Elementwise ops, casts and Python operators against TensorFlow."""

import math
import operator

import numpy as np
import pytest
from samples import (
    EVERY,
    FLOATS,
    INF,
    INTS,
    NAN,
    NUMBERS,
    SIGNED,
    UNSIGNED,
    array,
    data,
    extremes,
    nonzero,
    uniform,
)
from tf_oracle import Case, call, check, each, op

EXACT = {"signed_zeros": True}
WIDE = ["float32", "float64"]

# op: (dtypes, domain, tolerance)
UNARY = {
    "negative": (FLOATS + SIGNED, (-9, 9), EXACT),
    "abs": (FLOATS + SIGNED, (-9, 9), EXACT),
    "sign": (FLOATS + SIGNED, (-9, 9), {}),
    "square": (NUMBERS, (-9, 9), EXACT),
    "floor": (FLOATS, (-9, 9), EXACT),
    "math.ceil": (FLOATS, (-9, 9), EXACT),
    "round": ([*FLOATS, "int32", "int64"], (-9, 9), {}),
    "math.is_nan": (FLOATS, (-9, 9), {}),
    "math.is_inf": (FLOATS, (-9, 9), {}),
    "math.is_finite": (FLOATS, (-9, 9), {}),
    "sqrt": (FLOATS, (0, 99), {"ulps": 2}),
    "math.rsqrt": (FLOATS, (0.01, 99), {"ulps": 4}),
    "exp": (FLOATS, (-9, 9), {"ulps": 4}),
    "math.log": (FLOATS, (0.01, 99), {"ulps": 4}),
    "math.log1p": (FLOATS, (-0.9, 9), {"ulps": 4}),
    "sin": (FLOATS, (-9, 9), {"ulps": 4, "atol": 1}),
    "cos": (FLOATS, (-9, 9), {"ulps": 4, "atol": 1}),
    "tanh": (FLOATS, (-9, 9), {"ulps": 8}),
    "sigmoid": (FLOATS, (-9, 9), {"ulps": 8}),
    "math.erf": (FLOATS, (-4, 4), {"ulps": 8}),
    "nn.relu": ([*FLOATS, *SIGNED, "uint8"], (-9, 9), {}),
    "nn.leaky_relu": (FLOATS, (-9, 9), {"ulps": 1}),
    "nn.softplus": (FLOATS, (-9, 9), {"ulps": 8, "atol": 1}),
    "nn.silu": (FLOATS, (-9, 9), {"ulps": 8}),
    "nn.gelu": (FLOATS, (-5, 5), {"ulps": 8, "atol": 4}),
}


def by_formula(formula):
    return lambda m, x: m.constant([formula(float(value)) for value in x.numpy().flat], x.dtype, x.shape)


# In float64, TensorFlow's erf of infinity is NaN, and its GELU has constants that were rounded to float32.
FLOAT64_REFERENCES = {
    "math.erf": by_formula(math.erf),
    "nn.gelu": by_formula(lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
}
TANH_GELU = by_formula(lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


def unary_cases():
    for name, (dtypes, (low, high), tolerance) in UNARY.items():
        for dtype in dtypes:
            ordinary = uniform((3, 67), dtype, low, high) if dtype in FLOATS else data((3, 67), dtype)
            reference = FLOAT64_REFERENCES.get(name) if dtype == "float64" else None
            yield Case(name, op(name), ordinary, reference=reference, **tolerance)
            # Repeated, so that each value meets both the vector loop and its remainder.
            yield Case(
                f"{name}-extremes", op(name), np.tile(extremes(dtype), 5), reference=reference, **tolerance
            )
        for shape in [(), (0, 3), (100_003,)]:
            yield Case(name, op(name), uniform(shape, "float32", low, high), **tolerance)
    yield call("logical_not", data((3, 67), "bool"))
    yield call("nn.leaky_relu", uniform((67,)), alpha=0.01, options={"ulps": 1})
    yield call("nn.leaky_relu", uniform((67,)), alpha=1.5, options={"ulps": 1})
    for dtype in WIDE:
        yield call(
            "nn.gelu",
            uniform((67,), dtype),
            approximate=True,
            options={"ulps": 8, "atol": 8, "reference": TANH_GELU},
        )
        yield call("round", array([0.49999997, 2.5, 3.5, -3.5, 8388607.5, 8388609, 1e30], dtype))
        tiny = array([1e-30, -1e-20, 1e-10, -1e-6, 1e-4, -1e-2], dtype)
        for name in ["tanh", "sin", "math.erf", "math.log1p", "exp", "sigmoid"]:
            yield Case(f"{name}-tiny", op(name), tiny, ulps=8)
        huge = array([-1e30, -1e4, -80, -30, 30, 80, 1e4, 1e30], dtype)
        for name in ["tanh", "math.erf", "exp", "sigmoid", "nn.softplus", "math.log", "sqrt"]:
            yield Case(f"{name}-huge", op(name), huge, ulps=8)
        for name in ["sin", "cos"]:
            yield Case(f"{name}-huge", op(name), array([100, -1e3, 12345.678, 1e6, -1e9], dtype), atol=4)


@each(unary_cases())
def test_unary(case):
    check(case)


# op: (dtypes, tolerance)
BINARY = {
    "add": (NUMBERS, EXACT),
    "subtract": (NUMBERS, EXACT),
    "multiply": (NUMBERS, EXACT),
    "divide": (NUMBERS, {"ulps": 1}),
    "math.floordiv": (NUMBERS, {}),
    "math.floormod": (NUMBERS, {}),
    "maximum": (NUMBERS, {}),
    "minimum": (NUMBERS, {}),
    "equal": (EVERY, {}),
    "not_equal": (EVERY, {}),
    "less": (NUMBERS, {}),
    "less_equal": (NUMBERS, {}),
    "greater": (NUMBERS, {}),
    "greater_equal": (NUMBERS, {}),
    "logical_and": (["bool"], {}),
    "logical_or": (["bool"], {}),
    "math.logical_xor": (["bool"], {}),
}
BROADCASTS = [
    ((), ()),
    ((), (5,)),
    ((2, 19), ()),
    ((1,), (1, 1, 1)),
    ((4, 1), (1, 35)),
    ((3, 4, 5), (5,)),
    ((3, 1, 5), (3, 4, 5)),
    ((3, 4, 5), (3, 4, 1)),
    ((2, 1, 3, 1, 2), (4, 1, 5, 1)),
    ((0,), ()),
    ((2, 0, 1), (1, 3)),
    ((301, 257), (257,)),
    ((301, 1), (301, 257)),
    ((100_003,), (100_003,)),
]


def binary_cases():
    for name, (dtypes, tolerance) in BINARY.items():
        divides = name in ("divide", "math.floordiv", "math.floormod")
        for dtype in dtypes:
            y = data((67,), dtype, 1)
            yield Case(name, op(name), data((3, 67), dtype), nonzero(y) if divides else y, **tolerance)
            if dtype in NUMBERS:
                x = y = extremes(dtype)
                if divides and dtype in INTS:
                    y = y[y.astype(object) * (y.astype(object) + 1) != 0]  # neither 0 nor -1
                yield Case(f"{name}-extremes", op(name), x[:, None], y, **tolerance)
    for name, dtype in [("subtract", "float32"), ("less", "int64"), ("logical_or", "bool")]:
        for left, right in BROADCASTS:
            yield call(name, data(left, dtype), data(right, dtype, 1))
    yield call("add", data((2, 3), "string"), data((3,), "string"))
    for dtype in FLOATS:
        yield call("pow", uniform((3, 67), dtype, 0.2, 4), uniform((67,), dtype), options={"ulps": 4})
        yield Case("pow-extremes", op("pow"), extremes(dtype)[:, None], extremes(dtype), ulps=4)
    for exponent in [0.0, 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5]:
        yield call("pow", array([NAN, INF, 0, 1, -1, 0.3, -2.5, 7]), exponent, options={"ulps": 4})
    for dtype in SIGNED:
        yield call("pow", extremes(dtype)[:, None], array([0, 1, 2, 3, 5, 31, 64], dtype))
    for dtype in ["int32", "int64"]:
        yield Case("floordiv-overflow", op("math.floordiv"), extremes(dtype), array(-1, dtype))
    yield call("math.floormod", array([1e9, -1e9, 5.5, 1, -1e-9]), array([7, 7, -0.1, 0.1, 1]))


@each(binary_cases())
def test_binary(case):
    check(case)


def many_input_cases():
    for dtype in NUMBERS:
        yield Case("add_n", lambda m, *xs: m.add_n(list(xs)), *(data((3, 7), dtype, i) for i in range(3)))
        yield call("clip_by_value", data((3, 7), dtype), 1, 2)
    yield Case("add_n", lambda m, x: m.add_n([x]), data((3,)))
    yield Case("add_n-repeated", lambda m, x: m.add_n([x] * 11), data((3,)))
    yield call("clip_by_value", extremes("float32"), -1.0, 2.0)
    yield call("clip_by_value", data((3, 7)), data((7,), seed=1) - 2, data((3, 1), seed=2) + 3)
    yield Case("clip_by_value-crossed", op("clip_by_value"), data((9,)), 1.0, -1.0)
    for dtype in EVERY:
        yield call("where", data((3, 7), "bool"), data((3, 7), dtype), data((7,), dtype, 1))
    for shapes in [
        [(), (2, 3), (2, 3)],
        [(3,), (3, 3), (3, 3)],
        [(4, 1, 1), (3, 1), (5,)],
        [(5,), (), ()],
        [(0, 1), (3,), ()],
        [(301, 257), (257,), (301, 1)],
    ]:
        yield call("where", data(shapes[0], "bool"), data(shapes[1]), data(shapes[2], seed=1))
    yield Case("where-scalar", lambda m, x: m.where(m.math.is_finite(x), x, 0.0), extremes("float32"))
    yield Case("where-scalar", lambda m, x: m.where(x > 0, 1, -1), data((9,)))
    for dtype in ["bool", "float32", "float64", "int8", "uint8", "int32", "int64"]:
        yield call("where", data((3, 4, 2), dtype))
    for mask in [
        array([True], "bool"),
        array([False] * 3, "bool"),
        data((0, 2), "bool"),
        extremes("float32"),
    ]:
        yield call("where", mask)


@each(many_input_cases())
def test_many_inputs(case):
    check(case)


@pytest.mark.parametrize("source", [*NUMBERS, "bool"])
def test_cast(source):
    def to(targets):
        return lambda m, x: [m.cast(x, getattr(m, target)) for target in targets]

    if source in FLOATS:  # a float outside an integer type's range has no defined result
        check(Case("truncates", to(SIGNED), uniform((67,), source, -120, 120)))
        check(Case("truncates", to(UNSIGNED), uniform((67,), source, 0, 250)))
        check(Case("rounds", to(FLOATS), uniform((999,), source, 0.01, 9e3)))
        check(Case("extremes", to([*FLOATS, "bool"]), extremes(source), signed_zeros=True))
    else:
        values = data((67,), source) if source == "bool" else extremes(source)
        check(Case("wraps", to([*NUMBERS, "bool"]), values))


def test_cast_to_half_rounds_ties_to_even_and_overflows():
    values = array([2049, 2051, 257, 259, 65519, 65520, -1e9, 3.4e38])
    check(Case("ties", lambda m, x: [m.cast(x, m.float16), m.cast(x, "bfloat16")], values))


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]


def operator_cases():
    def forms(f, scalar):
        def fn(m, x, y):
            vector = np.full(3, scalar, x.dtype.as_numpy_dtype)
            return [f(x, y), f(x, scalar), f(scalar, x), f(x, [scalar] * 3), f(x, vector), f(vector, x)]

        return fn

    for name in ARITHMETIC:
        for dtype, scalar in [("float32", 1.5), ("float64", 0.1), ("float16", 2), ("int32", 2), ("int64", 3)]:
            x, y = abs(nonzero(data((2, 3), dtype))), abs(nonzero(data((3,), dtype, 1)))
            ulps = 4 if name in ("pow", "truediv") else 0
            yield Case(name, forms(getattr(operator, name), scalar), x, y, ulps=ulps)
    for name in ["and_", "or_", "xor"]:
        yield Case(name, forms(getattr(operator, name), True), data((2, 3), "bool"), data((3,), "bool"))
        for dtype in ["int32", "uint8", "int64"]:
            yield Case(name, forms(getattr(operator, name), 3), data((2, 3), dtype), data((3,), dtype, 1))
    for dtype in ["int8", "uint8", "int64"]:
        yield Case("invert", lambda m, x: ~x, extremes(dtype))
    yield Case("invert", lambda m, x: ~x, data((5,), "bool"))
    for dtype in ["float32", "int32"]:
        yield Case("neg-abs", lambda m, x: [-x, abs(x)], data((5,), dtype))
    yield Case("matmul", lambda m, x, y: [x @ y, np.eye(2, dtype="float32") @ x], data((2, 3)), data((3, 4)))
    yield Case("python-operands", lambda m: [m.add(1, 2), m.multiply([1.5], 2.0), m.less([1, 3], 2)])
    yield Case("python-operand-first", lambda m, x: [m.add(1.0, x), m.maximum(0.0, x)], data((3,)))
    yield Case("wide-scalar", lambda m, x: x + (2**62 + 1), data((3,), "int64"))


@each(operator_cases())
def test_operators(case):
    check(case)


@pytest.mark.parametrize(
    ("names", "inputs"),
    [
        (
            "negative abs sign square sqrt rsqrt exp log log1p sin cos tanh sigmoid erf floor ceil round "
            "is_nan is_inf is_finite",
            [array([0.3, 1.7])],
        ),
        (
            "add subtract multiply divide floordiv floormod pow maximum minimum "
            "equal not_equal less less_equal greater greater_equal",
            [array([0.5, 2, 7]), array(2)],
        ),
        ("logical_and logical_or logical_xor", [array([[0], [1]], "bool"), array([0, 1], "bool")]),
        ("logical_not", [array([0, 1], "bool")]),
    ],
    ids=["unary", "binary", "logical", "not"],
)
def test_ops_are_both_at_the_top_and_under_math(names, inputs):
    for name in names.split():

        def both(m, *xs, name=name):
            under_math = getattr(m.math, name)
            at_top = getattr(m, name) if m.__name__ == "hilt" else under_math
            return [under_math(*xs), at_top(*xs)]

        check(Case(name, both, *inputs, ulps=8))
