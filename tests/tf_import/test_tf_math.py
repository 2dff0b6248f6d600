"""TensorFlow's elementwise ops, reductions, products and random ops."""

import numpy as np
import pytest
from samples import FLOATS, INF, INTS, NAN, NUMBERS, SIGNED, array, data, extremes, nonzero, uniform
from tf_graphs import BOTH, INDICES, WIDE, arg, build, check, check_invalid, each, grid, op, run_tensorflow

import hilt

EXACT = {"signed_zeros": True}
USUAL = [*WIDE, *INDICES]
# ops, dtypes, domain, tolerance
UNARY = [
    ("Neg Abs", FLOATS + SIGNED, (-9, 9), EXACT),
    ("Sign Square", FLOATS + SIGNED, (-9, 9), {}),
    ("Floor Ceil", FLOATS, (-9, 9), EXACT),
    ("Rint", WIDE, (-9, 9), EXACT),
    ("Round", FLOATS + INDICES, (-9, 9), {}),
    ("IsNan IsInf IsFinite", FLOATS, (-9, 9), {}),
    ("Reciprocal Inv", FLOATS, (-9, 9), {"ulps": 2}),
    ("Sqrt Rsqrt Log Log1p", FLOATS, (0.01, 99), {"ulps": 4}),
    ("Exp Expm1 Sinh Cosh Asinh Atan Tan", FLOATS, (-9, 9), {"ulps": 4}),
    ("Expm1 Log1p Sinh Asinh Atanh Tanh", WIDE, (-1e-5, 1e-5), {"ulps": 4}),
    ("Sin Cos", FLOATS, (-9, 9), {"ulps": 4, "atol": 1}),
    ("Asin Acos Atanh", FLOATS, (-0.99, 0.99), {"ulps": 4}),
    ("Acosh", FLOATS, (1.1, 99), {"ulps": 4}),
    ("Tanh Sigmoid", FLOATS, (-9, 9), {"ulps": 8}),
    ("Erf Erfc", FLOATS, (-4, 4), {"ulps": 16}),
    ("Invert", INTS, None, {}),
]
BINARY = [
    ("Add", FLOATS + SIGNED, {}),
    ("AddV2 Sub Mul Maximum Minimum", [*FLOATS, *SIGNED, "uint8", "uint32"], {}),
    ("Less LessEqual Greater GreaterEqual Equal NotEqual", ["float16", *USUAL, "uint8"], {}),
    ("SquaredDifference", USUAL, {}),
    ("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", INTS, {}),
    ("RealDiv Div DivNoNan Xdivy", ["float16", *WIDE], {"ulps": 1}),
    ("MulNoNan", ["float16", *WIDE], {}),
    ("Xlogy Xlog1py Atan2 Pow", WIDE, {"ulps": 4}),
]
BROADCASTS = [((2, 1, 3), (4, 1)), ((), (5,)), ((2, 3), ()), ((0, 3), (1, 3)), ((), ())]


def unary():
    for kinds, dtypes, domain, tolerance in UNARY:
        for kind in kinds.split():
            for dtype in dtypes:
                x = extremes(dtype)
                if kind in ("Erf", "Erfc") and dtype == "float64":  # TensorFlow gives NaN for infinities
                    x = x[~np.isinf(x)]
                if dtype in FLOATS:
                    x = np.concatenate([x, uniform((40,), dtype, *domain)])
                yield op(kind, x, **tolerance)
    yield op("Exp", data((0, 3)))
    yield op("Neg", data(()))
    yield op("LogicalNot", data((2, 3), "bool"))


def binary():
    for kinds, dtypes, tolerance in BINARY:
        for kind in kinds.split():
            for dtype in dtypes:
                x = extremes(dtype)
                if kind in ("Maximum", "Minimum") and dtype in FLOATS:  # a NaN wins on some CPUs only
                    x = x[1:]
                yield op(kind, x[:, None], x, **tolerance)
    for a, b in BROADCASTS:
        for kind in "Sub", "Less", "SquaredDifference", "MulNoNan":
            yield op(kind, data(a), data(b, seed=1))
        for kind in "LogicalAnd", "LogicalOr", "Equal":
            yield op(kind, data(a, "bool"), data(b, "bool", 1))
    for kind in "Equal", "NotEqual":
        yield op(kind, data((4, 1), "string"), data((5,), "string"))
        yield op(kind, data((2, 3)), data((3,)), incompatible_shape_error=False)
        yield op(kind, data((2, 3)), data((4,)), incompatible_shape_error=False)
    for dtype in INDICES:
        yield op("Pow", data((7, 1), dtype), array([0, 1, 2, 5], dtype))
    for attrs in {}, {"tolerance": 0.25}, {"tolerance": 0.3}:
        yield op("ApproximateEqual", array([1, 1, 1, 1, NAN]), array([1, 1.000001, 1.25, 2, NAN]), **attrs)


def divisions():
    for kinds, dtypes in [
        ("Div TruncateDiv FloorDiv FloorMod", ["int8", "int16", "uint8", *USUAL]),
        ("Mod TruncateMod", USUAL),
    ]:
        for kind in kinds.split():
            for dtype in dtypes:
                ulps = int(kind == "Div")
                yield op(kind, data((12, 1), dtype), nonzero(data((9,), dtype, 1)), ulps=ulps)
    for kind in "Mod", "TruncateMod", "FloorMod", "FloorDiv":
        yield op(kind, extremes("float32")[:, None], extremes("float32"))


def sums_and_choices():
    for dtype in ["float16", *USUAL]:
        for count in 1, 2, 9:
            terms = [data((2, 3), dtype, seed) for seed in range(count)]
            yield op("AddN", terms)
            yield op("AccumulateNV2", terms, shape=[2, 3])
        x = data((3, 4), dtype)
        yield op("ClipByValue", x, array(-1, dtype), array(1, dtype))
        yield op("ClipByValue", x, -abs(data((3, 4), dtype, 1)), abs(data((3, 4), dtype, 2)))
        yield op("ClipByValue", x, array(-1, dtype), abs(data((3, 4), dtype, 2)))
    for dtype in "float32", "int64", "bool", "string":
        for shape in (), (3,), (3, 3):  # to Select, a vector picks rows
            for kind in "Select", "SelectV2":
                yield op(kind, data(shape, "bool", 3), data((3, 3), dtype), data((3, 3), dtype, 1))
        yield op("SelectV2", data((4, 1, 1), "bool"), data((3, 1), dtype), data((2,), dtype))
    yield op("Select", data((0,), "bool"), data((0, 2)), data((0, 2)))


def casts():
    for source in [*NUMBERS, "bool"]:
        for target in [*NUMBERS, "bool"]:
            if source in FLOATS and target in INTS:  # out of range, the result is undefined
                x = uniform((12,), source, -99 if target in SIGNED else 0, 99)
            else:
                x = data((4,), source) if source == "bool" else extremes(source)
            yield op("Cast", x, DstT=target)
    for target in "float16", "bfloat16":
        yield op("Cast", uniform((40,)), DstT=target)
        yield op("Cast", uniform((40,)), DstT=target, Truncate=True)


def reductions():
    for kind in "Sum", "Prod", "Max", "Min", "Mean", "EuclideanNorm", "All", "Any":
        dtypes = ["bool"] if kind in ("All", "Any") else ["float32", "float64", "int32", "int64"]
        ulps = 2 if kind in ("Mean", "EuclideanNorm") else 8 * (kind == "Prod")
        x = data((2, 3, 4), dtypes[0])
        for axes in 1, [-1], [0, 2], [2, 0, 1], [], arg([-3, 1], "int64"):
            for keep in BOTH:
                yield op(kind, x, axes, keep_dims=keep, ulps=ulps)
        for dtype in dtypes[1:]:
            yield op(kind, data((5, 4), dtype), 1, ulps=ulps)
        for axis in 0, 1:
            yield op(kind, data((0, 3), dtypes[0]), axis)
        yield op(kind, data((), dtypes[0]), [])
    for kind in "Sum", "Max", "Min", "Mean":
        yield op(kind, array([[1, NAN, 2], [INF, 1, 2], [INF, -INF, 0]]), 1)
        yield op(kind, data((5, 4), "float16"), 1)
    for kind in "Sum", "Max", "Min":
        yield op(kind, data((0, 3), "int32"), 0)
        yield op(kind, data((5, 4), "uint8"), 0)
    for kind in "ArgMax", "ArgMin":
        for dtype in ["float16", *USUAL, "uint8", "bool"]:
            yield op(kind, data((6, 30), dtype), -1)
        for axis in 0, -2, arg(2, "int64"):
            for output in INDICES:
                yield op(kind, data((3, 4, 5)), axis, output_type=output)
        yield op(kind, data((0, 3)), 1)
    for kind in "Cumsum", "Cumprod":
        for attrs in grid(exclusive=BOTH, reverse=BOTH):
            yield op(kind, data((3, 4, 2)), -2, **attrs)
            yield op(kind, data((3, 4), "int32"), arg(0, "int64"), **attrs)
            yield op(kind, array([2, 0, INF, 1, NAN], "float64"), 0, **attrs)
        yield op(kind, data((2, 0)), 1)


def products():
    def matrix(shape, flip, dtype="float32"):
        x = data(shape, dtype)
        return np.ascontiguousarray(x.swapaxes(-1, -2)) if flip else x

    for a in BOTH:
        for b in BOTH:
            for dtype in FLOATS + INDICES:
                x, y = matrix((3, 4), a, dtype), matrix((4, 5), b, dtype)
                yield op("MatMul", x, y, transpose_a=a, transpose_b=b)
            yield op("BatchMatMul", matrix((2, 3, 4), a), matrix((2, 4, 5), b), adj_x=a, adj_y=b)
            for left, right in ((2, 1, 3, 4), (3, 4, 5)), ((3, 4), (2, 4, 1)), ((2, 3, 4), (4, 5)):
                x, y = matrix(left, a), matrix(right, b)
                yield op("BatchMatMulV2", x, y, adj_x=a, adj_y=b)
                yield op("BatchMatMulV3", x, y, adj_x=a, adj_y=b, Tout="float32")
    for left, right in ((0, 3), (3, 2)), ((2, 0), (0, 3)):
        yield op("MatMul", data(left), data(right))
    yield op("BatchMatMulV2", data((0, 2, 3)), data((1, 3, 2)))
    yield op("BatchMatMulV3", data((2, 3, 40), "int8"), data((2, 40, 2), "int8"), Tout="int32")
    sizes = {"a": [2], "b": [3], "c": [4], "d": [5], "e": [2], "z": [0], ".": [2, 3]}
    equations = "ab,bc->ac abc,cde->abde aecd,abcd->acbe a,a-> a,b->ba ab,ab->ab ab,cd->a ,ab->ba aab,bc->ac"
    equations += " ...c,cd->...d ...ab,...bc->...ca a...,a...->... az,zb->ab ab->ba aa->a aa-> abc->b a->aa"
    for equation in equations.split():
        terms = equation.replace("...", ".").split("->")[0].split(",")
        shapes = [tuple(size for label in term for size in sizes[label]) for term in terms]
        for dtype in "float32", "int32":
            yield op("Einsum", [data(shape, dtype) for shape in shapes], equation=equation)
    yield op("Einsum", [data((2, 1, 3, 4)), data((5, 4, 2))], equation="...ij,...jk->...ik")


def searches():
    for dtype in USUAL:
        for boundaries in [-1.0, 0.0, 0.0, 1.5], []:
            yield op("Bucketize", data((4, 5), dtype), boundaries=boundaries)
        for kind in "LowerBound", "UpperBound":
            for output in INDICES:
                yield op(kind, np.sort(data((2, 12), dtype)), data((2, 9), dtype), out_type=output)
    yield op("Bucketize", extremes("float32"), boundaries=[-1.0, 0.0, 1.5])
    yield op("LowerBound", data((2, 3)), data((2, 0)))


def segments():
    for dtype, index in ("float32", "int32"), ("float64", "int64"), ("int32", "int64"):
        for kind in "Sum", "Mean", "Max", "Min", "Prod":
            ids = array([1, 1, 1, 2, 4, 4], index)
            yield op(f"Segment{kind}", data((6, 2), dtype), ids, ulps=2 * (kind == "Mean"))
            yield op(f"Segment{kind}", data((0, 2), dtype), ids[:0])
        for kind in "Sum", "Max", "Min", "Prod":
            ids = array([3, 0, -1, 3, 1, 0], index)
            yield op(f"UnsortedSegment{kind}", data((6, 2), dtype), ids, 5)
            yield op(f"UnsortedSegment{kind}", data((2, 3), dtype), ids.reshape(2, 3), arg(4, "int64"))
            yield op(f"UnsortedSegment{kind}", data((0, 2), dtype), ids[:0], 2)


def fake_quantisation():
    x, close = uniform((20, 3), low=-8, high=8), {"ulps": 2}
    yield op("FakeQuantWithMinMaxArgs", x, **close)
    for attrs in grid(num_bits=[2, 8], narrow_range=BOTH):
        for low, high in (-1.1, 2.3), (0.5, 4.0), (-5.0, -1.0), (-3.0, 3.0):
            yield op("FakeQuantWithMinMaxArgs", x, min=low, max=high, **attrs, **close)
            yield op("FakeQuantWithMinMaxVars", x, low, high, **attrs, **close)
        yield op("FakeQuantWithMinMaxVarsPerChannel", x, [-1.1, 0.5, -5], [2.3, 4, -1], **attrs, **close)
    yield op("FakeQuantWithMinMaxVars", x, 0.0, 0.0)


@each(
    unary,
    binary,
    divisions,
    sums_and_choices,
    casts,
    reductions,
    products,
    searches,
    segments,
    fake_quantisation,
)
def test_ops(group):
    check(group())


def test_invalid_operands():
    x, ints = data((2, 3)), array([1, 0], "int32")
    check_invalid(
        [
            *(op(kind, x, data((4,))) for kind in ["AddV2", "Equal", "Less", "MatMul"]),
            *(op(kind, ints, ints) for kind in ["Div", "FloorDiv", "FloorMod", "Mod"]),
            *(op(kind, x, 2) for kind in ["Sum", "ArgMax", "Cumsum"]),
            op("Pow", ints, -ints),
            op("AddN", [x, data((3, 2))]),
            op("Select", data((3,), "bool"), x, x),
            op("Sum", x, [1, -1]),
            op("ArgMax", data((0, 3)), 0),
            op("MatMul", x, x),
            op("BatchMatMulV2", data((2, 3, 3)), data((4, 3, 3))),
            op("Einsum", [x, x], equation="ab,bc->ac"),
            op("SegmentSum", x, ints),
            op("UnsortedSegmentSum", x, ints, 1),
        ]
    )


def two_draws(case):
    """What two runs in a row give, in several forms of the graph."""
    for form in "known shape", "unknown rank", "function":
        source, [[name]], feeds = build([case], form)
        graph = hilt.load(source.as_graph_def().SerializeToString())
        with hilt.Session(graph) as sess:
            first, second = sess.run(name, feeds), sess.run(name, feeds)
        assert graph.get_tensor_by_name(name).shape.is_compatible_with(first.shape)
        yield first, second


SEEDS = {"seed": 1, "seed2": 2}
LOGITS = array([[0, 1, -INF, 2], [5, 5, 5, -INF]])
RANDOM = [
    *(
        op(kind, arg([2, 5000], index), dtype=dtype, **SEEDS)
        for kind in ["RandomUniform", "RandomStandardNormal", "TruncatedNormal"]
        for dtype, index in [("float32", "int32"), ("float64", "int64"), ("float16", "int32")]
    ),
    *(op("RandomUniformInt", [2, 5000], arg(-3, dtype), arg(4, dtype), **SEEDS) for dtype in INDICES),
    *(op("Multinomial", LOGITS, 5000, output_dtype=dtype, **SEEDS) for dtype in INDICES),
]


@pytest.mark.parametrize("case", RANDOM, ids=lambda case: case.name)
def test_distributions(case):
    expected = run_tensorflow(*build([case], "constant"))[0][0]
    for first, second in two_draws(case):
        assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
        assert not np.array_equal(first, second)
        for row, want in zip(np.sort(first), np.sort(expected), strict=True):
            # Kolmogorov and Smirnov's distance: equal distributions are this far apart once in 10^7 times.
            assert abs(row.searchsorted(want, "right") - want.searchsorted(want, "right")).max() < 0.06 * 5000
            if row.dtype.kind == "i":
                assert set(row) == set(want)
        if case.name.startswith("RandomUniform "):
            assert first.min() >= 0 and first.max() < 1
        if case.name.startswith("TruncatedNormal"):
            assert abs(first).max() <= 2


def test_shuffle_keeps_rows_whole():
    rows = np.arange(100, dtype="int32").reshape(50, 2)
    for first, second in two_draws(op("RandomShuffle", rows, **SEEDS)):
        assert not np.array_equal(first, second)
        np.testing.assert_array_equal(first[first[:, 0].argsort()], rows, strict=True)


def test_counts_and_products_with_many_zeros():
    values, none = array([[0, 3, 3, 9], [1, 1, 1, 0]], "int32"), data((0,))
    cases = [op("SparseMatMul", data((3, 2)), data((3, 4), "bfloat16"), transpose_a=True, a_is_sparse=True)]
    for weights in none, data((2, 4)):
        cases += [op(kind, values, arg(5), weights) for kind in ("Bincount", "DenseBincount")]
    cases += [op("DenseBincount", x, arg(4), none, binary_output=True) for x in (values, values[0])]
    check(cases)
