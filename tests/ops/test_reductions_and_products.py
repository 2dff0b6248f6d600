"""Reductions, scans, matmul and einsum against TensorFlow."""

import itertools

import numpy as np
from samples import FLOATS, INF, INTS, NAN, NUMBERS, array, data, extremes, uniform
from tf_oracle import Arg, Case, call, check, each, op

AXES = [None, Arg(0), Arg(-1), Arg([1]), Arg([0, 2]), Arg([-1, 1], "int64"), Arg([2, 0, 1]), Arg([])]
REDUCTIONS = ["sum", "mean", "max", "min", "prod", "all", "any"]


def reduction_cases():
    for kind in REDUCTIONS:
        name, logical = f"reduce_{kind}", kind in ("all", "any")
        main = "bool" if logical else "float32"
        options = {"ulps": {"mean": 1, "prod": 8}.get(kind, 0)}
        for axis, keepdims in itertools.product(AXES, [False, True]):
            yield call(name, data((2, 3, 4), main), axis, keepdims=keepdims, options=options)
        for dtype in [] if logical else NUMBERS:
            yield call(name, data((5, 3), dtype), 1, options=options)
        for dtype in [main] if logical else ["float32", "int32"]:
            for axis in [None, 0, 1]:
                yield call(name, data((0, 3), dtype), axis)
        yield call(name, data((), main))
        yield call(name, data((2, 3, 1, 2, 3), main), [0, 2, 3], options=options)
        if not logical:
            rows = array([[1, NAN, 2], [NAN, 1, 2], [1, 2, NAN], [INF, 1, 2], [INF, -INF, 0], [-INF] * 3])
            yield Case(f"{name}-nonfinite", op(name), rows, 1)
            yield Case(f"{name}-nonfinite", op(name), np.ascontiguousarray(rows.T), 0)
    for kind in ["sum", "mean", "max", "min"]:
        for shape, axis in [((100_003,), 0), ((301, 257), 0), ((301, 257), 1), ((3, 20_001), 1)]:
            yield call(f"reduce_{kind}", data(shape), axis, options={"ulps": int(kind == "mean")})
        for axis in [1, [0, 2]]:
            yield call(f"reduce_{kind}", data((37, 45, 51)), axis, options={"ulps": int(kind == "mean")})
    for position in [0, 517, 1002]:
        x = np.where(np.arange(1003) == position, np.float32(NAN), data((1003,)))
        yield Case(f"one-nan-at-{position}", lambda m, x: [m.reduce_max(x), m.reduce_min(x)], x)
    for dtype in INTS:
        for kind in ["sum", "prod", "max", "min"]:
            yield Case(f"reduce_{kind}-extremes", op(f"reduce_{kind}"), extremes(dtype)[1:])
    yield Case("mean-truncates", op("reduce_mean"), array([[1, 2], [-1, -2], [-7, 0]], "int32"), 1)
    for dtype in ["int8", "uint8", "int32"]:
        yield Case("mean-does-not-overflow", op("reduce_mean"), np.full(5, np.iinfo(dtype).max, dtype))


@each(reduction_cases())
def test_reductions(case):
    check(case)


def in_float64(name):
    return lambda m, x: m.cast(op(name)(m, m.cast(x, m.float64)), x.dtype)


@each(
    Case(name, op(name), uniform((size,), dtype, 0, 1), ulps=ulps, reference=in_float64(name))
    for name in ["reduce_sum", "reduce_mean"]
    for dtype, size, ulps in [("float32", 1_000_003, 32), ("float16", 9001, 1), ("bfloat16", 9001, 1)]
)
def test_long_sums_stay_accurate(case):
    check(case)


def search_cases():
    for name in ["argmax", "argmin"]:
        for axis in [None, Arg(0), Arg(1), Arg(-1, "int64")]:
            yield call(name, data((4, 30, 5)), axis)  # full of ties, which go to the first
        for dtype in [*NUMBERS, "bool"]:
            yield call(name, data((3, 37), dtype), 1)
        yield call(name, data((3, 4)), 1, output_type="int32")
        yield call(name, data((0, 3)), 1)
        yield call(name, array([[0, INF, -INF, INF, -INF], [INF] * 5, [-INF] * 5]), 1)
        yield call(name, array([2**62, 2**62 + 1, 2**62 - 1], "int64"))
        for shape, axis in [((100_003,), 0), ((301, 257), 0), ((301, 257), 1)]:
            yield call(name, uniform(shape), axis)
    for exclusive, reverse, axis in itertools.product([False, True], [False, True], [0, 1, -1]):
        yield call("cumsum", data((3, 4, 5)), Arg(axis), exclusive=exclusive, reverse=reverse)
    for dtype in NUMBERS:
        yield call("cumsum", data((9, 2), dtype))
    yield call("cumsum", data((2, 0)), 1)
    yield call("cumsum", array([1, INF, 2, -INF, 3]), exclusive=True)
    yield call("cumsum", extremes("int32"))
    for axis in [0, 1]:
        yield call("cumsum", data((301, 257)), Arg(axis, "int64"))


@each(search_cases())
def test_argmax_and_cumsum(case):
    check(case)


def matmul_cases():
    sizes = [(1, 1, 1), (1, 129, 515), (515, 129, 1), (1, 1031, 1), (2, 64, 33), (4, 128, 512), (7, 5, 3)]
    sizes += [(13, 1, 17), (16, 16, 16), (33, 65, 49), (131, 1037, 67), (259, 261, 263), (5, 9, 4201)]
    sizes += [(0, 3, 2), (2, 0, 3), (2, 3, 0)]
    for (m, k, n), ta, tb in itertools.product(sizes, [False, True], [False, True]):
        a, b = data((k, m) if ta else (m, k)), data((n, k) if tb else (k, n), seed=1)
        yield call("matmul", a, b, transpose_a=ta, transpose_b=tb)
    for m, k, n in sizes:  # constant weights may be packed ahead of time
        weights = data((k, n), seed=1)
        yield Case(f"weights-{n}", lambda m, x, w=weights: m.matmul(x, w), data((m, k)))
        yield Case(
            f"weights-transposed-{n}",
            lambda m, x, w=weights: m.matmul(x, w.T, transpose_b=True),
            data((m, k)),
        )
        yield Case(f"weights-first-{n}", lambda m, x, w=weights: m.matmul(w.T, x), data((k, m)))
    for dtype in [*FLOATS, "int32", "int64"]:
        yield call("matmul", data((5, 19), dtype), data((19, 7), dtype))
        yield call("matmul", data((2, 5, 3), dtype), data((2, 3, 7), dtype))
    yield call("matmul", data((67, 131), "float64"), data((131, 71), "float64"))
    yield call("matmul", array([[2**30, 2**30 + 1]], "int32"), array([[3], [2]], "int32"))
    for a, b in [
        ((3, 4, 5), (5, 2)),
        ((4, 5), (3, 5, 2)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((1, 4, 5), (3, 5, 1)),
        ((0, 4, 5), (5, 2)),
        ((9, 65, 67), (9, 67, 33)),
    ]:
        yield call("matmul", data(a), data(b))
    yield call("matmul", data((2, 5, 4)), data((2, 3, 5)), transpose_a=True, transpose_b=True)
    yield call("matmul", data((5, 4)), data((3, 5)), adjoint_a=True, adjoint_b=True)
    yield call("matmul", array([[0, 1], [INF, 1], [NAN, 0]]), array([[INF, 0, 1], [1, 1, 0]]))
    for dtype in ["float32", "float64"]:
        a, b = uniform((33, 200), dtype, 0, 1), uniform((200, 35), dtype, 0, 1)
        yield call("matmul", a, b, options={"ulps": 16})
    yield Case("views", lambda m, x: m.matmul(m.transpose(x)[1::2], x[::-1, 2:]), data((19, 23)))
    yield Case("broadcast-operand", lambda m, x: m.broadcast_to(x[0], [4, 5]) @ x, data((5, 5)))
    for activation, rows, bias in itertools.product(
        ["identity", "nn.relu", "tanh", "sigmoid"], [1, 37], [(), (35,), (37, 1), (37, 35), (2, 1, 35)]
    ):
        yield Case(
            f"dense-{activation}",
            lambda m, x, b, f=op(activation): f(m, x @ (data((600, 35)) / 16) + b),  # noqa: B008
            data((rows, 600)),
            data(bias),
            ulps=8,
        )


@each(matmul_cases())
def test_matmul(case):
    check(case)


EQUATIONS = {
    "ij,jk->ik": [(3, 4), (4, 5)],
    "ij,jk": [(3, 4), (4, 5)],
    "kj,ji": [(3, 4), (4, 5)],
    " i j , k j -> k i ": [(3, 4), (5, 4)],
    "i,i->": [(7,), (7,)],
    "i,j->ij": [(3,), (4,)],
    "ij,ij->ij": [(3, 4), (3, 4)],
    "ij,kl->": [(3, 4), (2, 5)],
    "ij,j->i": [(3, 0), (0,)],
    ",i->i": [(), (3,)],
    "ij->ji": [(3, 4)],
    "ba": [(3, 4)],
    "ijk->j": [(2, 3, 4)],
    "ii->i": [(4, 4)],
    "ii": [(4, 4)],
    "iji->ij": [(3, 2, 3)],
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "bqhd,bkhd->bhqk": [(2, 33, 3, 16), (2, 35, 3, 16)],
    "abc,cde->abde": [(2, 3, 4), (4, 2, 5)],
    "aB,Bc->ca": [(3, 4), (4, 5)],
    "...ij,...jk->...ik": [(2, 1, 3, 4), (5, 4, 2)],
    "...i,ij": [(2, 3, 4), (4, 5)],
    "i...->...": [(2, 3, 4)],
    "ij,jk,kl->il": [(2, 3), (3, 4), (4, 5)],
}


def einsum_cases():
    for equation, shapes in EQUATIONS.items():
        yield call("einsum", equation, *(data(shape, seed=i) for i, shape in enumerate(shapes)))
    for dtype in [*FLOATS, "int32", "int64"]:
        yield call("einsum", "bij,jk->kbi", data((2, 3, 4), dtype), data((4, 5), dtype))


@each(einsum_cases())
def test_einsum(case):
    check(case)
