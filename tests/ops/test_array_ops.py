"""Ops that make, reshape and move data, and indexing, against TensorFlow."""

import numpy as np
from samples import EVERY, FLOATS, NUMBERS, array, data, extremes
from tf_oracle import Arg, Case, call, check, each, op

X = np.arange(24, dtype="float32").reshape(2, 3, 4)
EMPTY = data((2, 0, 3))
LARGE = np.arange(67 * 35 * 41, dtype="float32").reshape(67, 35, 41)
RANK, SIZES = {"needs_rank": True}, {"needs_sizes": True}


def ints(values, dtype="int32"):
    return array(values, dtype)


def concat(m, axis, *xs):
    return m.concat(list(xs), axis)


def stack(m, axis, *xs):
    return m.stack(list(xs), axis)


def creation_cases():
    for dtype in [*NUMBERS, "bool"]:
        yield call("zeros", Arg([2, 3]), dtype)
        yield call("ones", Arg([2, 3]), dtype)
        yield Case("like", lambda m, x: [m.zeros_like(x), m.ones_like(x)], data((2, 3), dtype))
    yield call("zeros", Arg([2]), "string")
    yield call("zeros_like", data((2,), "string"))
    for shape in [Arg([]), Arg([0, 3]), Arg([301, 257]), Arg([2, 1], "int64"), 3, (1, 2)]:
        yield call("zeros", shape)
        yield call("ones", shape)
    yield call("zeros_like", extremes("float32"))
    yield call("ones_like", EMPTY)
    yield call("ones_like", X, dtype="int64")
    yield call("zeros_like", X, dtype="bool")
    for dtype in EVERY:
        yield call("fill", Arg([2, 3]), data((), dtype))
    for value in [7, 1.5, True, "text"]:
        yield call("fill", Arg([2], "int64"), value)
    yield Case("fill-mixed-list", lambda m, x: m.fill([m.shape(x)[0], 5], 1.0), X)

    for bounds in [(5,), (0,), (2, 9), (3, 3), (-3, 10, 4), (9, 0, -3), (9, -1, -3), (70_001,)]:
        yield call("range", *map(Arg, bounds))
    for dtype in ["int64", "float32", "float64"]:
        yield call("range", array(1, dtype), array(9, dtype), array(3, dtype))
        yield call("range", 1, 9, 2, dtype=dtype)
    yield call("range", 2**40, 2**40 + 3)
    yield call("range", -(2**31), 2**31 - 1, 2**30)
    yield call("range", 0, 1, 0.125)
    yield call("range", 0.0, 1.0, 0.3, options={"ulps": 2})
    yield call("range", 3.0)
    for dtype in ["float32", "float64"]:
        for count in [1, 2, 7]:
            yield call("linspace", array(-1, dtype), array(2.5, dtype), Arg(count), options={"atol": 4})
    yield call("linspace", 10.0, 0.0, 5)
    yield call("linspace", 0, 10, 5)
    yield call("linspace", ints(0), ints(10), 5)
    for axis in [0, -1]:
        yield call("linspace", array([0, 5]), array([10, 45]), 5, axis=axis)

    for sizes in [(3,), (0,), (2, 4), (4, 2)]:
        yield call("eye", *map(Arg, sizes))
    yield call("eye", 2, 3, batch_shape=[2, 1])
    for dtype in [*FLOATS, "int32", "int64", "bool"]:
        yield call("eye", 3, dtype=dtype)
        yield call("one_hot", ints([0, 2]), 3, *[True, False] * (dtype == "bool"), dtype=dtype)
    for axis in [None, -1, 0, 1, 2]:
        yield call("one_hot", ints([[0, 2, -1], [3, 4, 1]]), Arg(4), axis=axis)
    for indices in [ints(1), ints([]), ints([2, 255], "uint8"), ints([1, 2**32], "int64")]:
        yield call("one_hot", indices, Arg(3))
    yield call("one_hot", ints([1]), Arg(0))
    yield call("one_hot", ints([0, 2, 5]), 3, 5, -1)
    yield call("one_hot", ints([0, 2, 5]), 3, "on", "off")
    yield call("one_hot", ints([0, 2, 5]), 3, array(0.9, "float64"), array(0.05, "float64"))

    values = [1, 2**31, 1.5, True, "żółw", b"\0", [], [[]], [1, 2.5], [[1, 2], [3, 4]], (1, 2**40)]
    values += [np.float64(0.1), np.int8(3), np.float16(2), ["a", "bc"]]
    for value in values:
        yield Case("literal", lambda m, v: [m.constant(v), m.convert_to_tensor(v)], value)
    yield Case("mixed-list", lambda m: [m.constant([np.float32(1), 2.0]), m.constant([np.int32(1), 2])])
    yield Case(
        "hint", lambda m: [m.convert_to_tensor(v, dtype_hint=d) for v, d in [(1.0, "int32"), (1, "float64")]]
    )
    yield call("constant", 7, shape=[2, 3])
    yield call("constant", [1, 2, 3, 4, 5, 6], shape=[2, 3])
    yield call("constant", 2**64 - 1, dtype="uint64")
    yield call("constant", 0.1, dtype="float64")
    for dtype in NUMBERS:
        yield call("constant", [1, 2], dtype=dtype)
    yield Case("constant-strided", lambda m: m.constant(X.T[::-1, :, 1]))
    yield Case("constant-unicode-array", lambda m: m.constant(np.array(["a", "żółw"])))
    yield Case("convert-packs", lambda m, x: m.convert_to_tensor([[x, 1.0], [2.0, x]]), array(5))


@each(creation_cases())
def test_creation(case):
    check(case)


def movers(m, x):
    return [
        m.identity(x),
        m.stop_gradient(x),
        m.reshape(x, [4, -1]),
        m.transpose(x, [2, 0, 1]),
        m.squeeze(m.expand_dims(x, 1), [1]),
        m.concat([x, x[:, :1]], 1),
        m.stack([x, x[::-1]], 2),
        *m.unstack(x, 3, 1),
        *m.split(x, 2, 2),
        m.slice(x, [0, 1, 1], [2, 2, 2]),
        x[1, ::-1, 1::2],
        m.tile(x, [1, 2, 2]),
        m.pad(x, [[0, 1], [1, 0], [2, 2]]),
        m.reverse(x, [0, 2]),
        m.roll(x, 1, 2),
        m.broadcast_to(x[:, :1], [2, 2, 3, 4]),
        m.gather(x, [3, 0, 3], axis=2),
        m.gather_nd(x, [[1, 2], [0, 0]]),
        m.shape(x),
        m.size(x),
        m.rank(x),
    ]


def movers_through_int32(m, x):
    """TensorFlow cannot tile uint16."""
    results = movers(m, m.cast(x, m.int32))
    return [m.cast(result, x.dtype) for result in results[:-3]] + results[-3:]


@each(
    Case(
        "movers",
        movers,
        data((2, 3, 4), dtype),
        reference=movers_through_int32 if dtype == "uint16" else None,
    )
    for dtype in EVERY
)
def test_every_dtype_moves(case):
    check(case)


def shape_cases():
    for x in [X, EMPTY, array(1)]:
        yield Case("measure", lambda m, x: [m.shape(x), m.size(x), m.rank(x)], x)
        yield Case("measure64", lambda m, x: [m.shape(x, m.int64), m.size(x, out_type=m.int64)], x)
        yield call("transpose", x)
    for shape in [[24], [-1], [4, -1], [-1, 1, 2, 3], [1, 24, 1]]:
        yield call("reshape", X, Arg(shape))
    yield call("reshape", X, Arg([6, 4], "int64"))
    yield call("reshape", data((1, 1)), Arg([]))
    yield call("reshape", array(1), Arg([-1, 1]))
    for shape in [[0], [5, 0], [-1, 3]]:
        yield call("reshape", EMPTY, Arg(shape))
    yield Case("reshape-like", lambda m, x, y: m.reshape(x, m.shape(y)), X, data((6, 4)))
    yield Case("reshape-mixed-list", lambda m, x: m.reshape(x, [m.shape(x)[0], -1]), X)
    yield Case("reshape-product", lambda m, x: m.reshape(x, [m.shape(x)[0] * m.shape(x)[1], 4]), X)
    yield Case("reshape-concat", lambda m, x: m.reshape(x, m.concat([m.shape(x)[:1], [-1, 2]], 0)), X)
    yield Case("reshape-view", lambda m, x: m.reshape(m.transpose(x)[1:], [-1]), X)
    for perm in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]]:
        yield call("transpose", LARGE, Arg(perm))
    yield call("transpose", X, Arg([-1, 0, 1], "int64"))
    yield call("transpose", data((2, 3, 1, 2, 3, 2, 2)), Arg([6, 0, 4, 2, 1, 5, 3]))
    for dtype in ["uint8", "float16", "float32", "int64"]:
        yield call("transpose", data((259, 131), dtype))
    for axis in [0, 2, 3, -1, -4]:
        yield call("expand_dims", X, Arg(axis))
    yield call("expand_dims", array(1), Arg(-1))
    for axis in [None, 0, -2, [0, 2], [-2], []]:
        yield call("squeeze", data((1, 3, 1, 2)), axis)
    yield call("squeeze", data((1, 1)))
    yield call("squeeze", data((1, 0)))
    for source, target in [((), []), ((), [2, 3]), ((3,), [2, 3]), ((2, 1), [4, 2, 3]), ((1, 3), [0, 3])]:
        yield call("broadcast_to", data(source), Arg(target))
    yield call("broadcast_to", data((301, 1)), Arg([301, 257], "int64"))


@each(shape_cases())
def test_shapes(case):
    check(case)


def joining_cases():
    for axis in [0, 1, 2, -1, -3]:
        yield Case("concat", concat, Arg(axis), X, X + 30, -X)
        yield Case("concat", concat, Arg(axis), LARGE, -LARGE)
        yield call("unstack", X, axis=axis, options=SIZES)
    yield Case("concat", concat, Arg(1), X)
    yield Case("concat", concat, Arg(1), EMPTY, data((2, 2, 3)), EMPTY, data((2, 1, 3)))
    yield Case("concat", concat, Arg(0), EMPTY, EMPTY)
    yield Case("concat-literal", lambda m, x: m.concat([[7], x, x], 0), data((2,), "int64"))
    for axis in [0, 1, 3, -1, -4]:
        yield Case("stack", stack, axis, X, -X)
    yield Case("stack", stack, 0, array(1), array(2), array(3))
    yield Case("stack", stack, 1, X)
    yield Case("stack", stack, -1, EMPTY, EMPTY)
    yield call("unstack", X, num=4, axis=-1)
    yield call("unstack", data((3,)), num=3)
    yield call("unstack", EMPTY, num=2)
    for count, axis in [(1, 0), (2, 0), (3, 1), (2, -1)]:
        yield call("split", X, count, Arg(axis))
    for sizes in [[1, 3], [1, -1, 2], [0, 4, 0], [4, -1], [4]]:
        yield call("split", X, Arg(sizes), Arg(-1))
    yield call("split", LARGE, 5, Arg(1))
    yield call("split", EMPTY, 2, Arg(1))


@each(joining_cases())
def test_joining_and_splitting(case):
    check(case)


def copying_cases():
    for begin, size in [([0, 0, 0], [-1] * 3), ([1, 1, 1], [1, -1, 2]), ([2, 0, 4], [0, 3, -1])]:
        yield call("slice", X, Arg(begin), Arg(size))
    yield call("slice", LARGE, Arg([1, 2, 3], "int64"), Arg([60, -1, 33], "int64"))
    for x, multiples in [
        (X, [1, 1, 1]),
        (X, [2, 1, 3]),
        (X, [1, 0, 2]),
        (EMPTY, [2, 2, 2]),
        (X, [31, 17, 9]),
    ]:
        yield call("tile", x, Arg(multiples))
    yield call("tile", array(1), Arg([]))
    yield call("tile", data((1, 3)), Arg([4, 1], "int64"))
    for mode in ["CONSTANT", "REFLECT", "SYMMETRIC", "reflect"]:
        yield call("pad", X, Arg([[1, 0], [2, 2], [0, 3]]), mode)
        yield call("pad", X, Arg([[0, 0]] * 3, "int64"), mode)
        yield call("pad", LARGE, Arg([[0, 0], [3, 1], [17, 20]]), mode)
    for dtype in ["float16", "float64", "uint8", "int64", "string"]:
        yield call("pad", data((3,), dtype), Arg([[2, 1]]), "REFLECT")
        yield call("pad", data((3,), dtype), Arg([[2, 1]]), "CONSTANT", data((), dtype, 1))
    yield call("pad", data((3,)), Arg([[3, 3]]), "SYMMETRIC")
    yield call("pad", EMPTY, Arg([[0, 0], [1, 1], [0, 1]]), constant_values=7)
    for axes in [[], [0], [-1], [0, 2], [2, 1, 0]]:
        yield call("reverse", X, Arg(axes))
    yield call("reverse", EMPTY, Arg([1]))
    yield call("reverse", LARGE, Arg([0, -1], "int64"))
    for shift, axis in [(0, 0), (1, 2), (-1, 1), (9, -1), (-9, 2), ([1, 2], [0, 2]), ([1, 2], [2, 2])]:
        yield call("roll", X, Arg(shift), Arg(axis))
    yield call("roll", EMPTY, Arg(1), Arg(1))
    yield call("roll", LARGE, Arg([5, -7], "int64"), Arg([0, 2], "int64"))


@each(copying_cases())
def test_copying(case):
    check(case)


def gather_cases():
    for axis in [0, 1, 2, -1]:
        for indices in [ints(1), ints([1, 0, 1], "int64"), ints([[0, 1], [1, 1]]), ints([])]:
            yield Case("gather", lambda m, x, i, axis: m.gather(x, i, axis=axis), X, indices, Arg(axis))
    yield call("gather", X, ints([1, 0], "int16"))
    yield call("gather", LARGE, ints(np.arange(200) * 7 % 67))
    yield call("gather", LARGE, ints(np.arange(50) * 7 % 41), axis=2)
    yield call("gather", EMPTY, ints([1]))
    for axis in [None, 1, 2, -1]:
        yield call("gather", X, ints([[2, 0], [1, 1]]), axis=axis, batch_dims=1)
    yield call("gather", X, ints([2, 0]), axis=1, batch_dims=1)
    yield call("gather", X, ints([[[3], [0], [1]], [[2], [2], [0]]]), axis=2, batch_dims=2)
    yield call("gather", X, ints([[2, 0], [1, 1]]), axis=1, batch_dims=-1)
    for indices in [[1], [1, 2, 3], [[1], [0]], [[1, 2], [0, 1]], [[[1, 2, 3]], [[0, 0, 1]]]]:
        yield call("gather_nd", X, ints(indices))
    yield call("gather_nd", X, ints(np.zeros((0, 2)), "int64"))
    yield call("gather_nd", X, ints(np.zeros((2, 0))))
    yield call("gather_nd", X, ints([[2], [0]]), batch_dims=1, options=RANK)
    yield call("gather_nd", X, ints([[[2, 3]], [[0, 1]]]), batch_dims=1, options=RANK)
    for dtype in [*NUMBERS, "bool"]:
        yield call("scatter_nd", ints([[4], [1], [4], [0]]), data((4,), dtype), Arg([6]))
    yield call("scatter_nd", ints([[2], [0]]), X, Arg([3, 3, 4]))
    yield call("scatter_nd", ints([[[0, 1], [1, 1]], [[1, 1], [0, 0]]]), data((2, 2, 3)), Arg([2, 2, 3]))
    yield call("scatter_nd", ints(np.zeros((0, 1))), data((0, 2)), Arg([3, 2]))
    yield Case(
        "scatter_nd", op("scatter_nd"), ints([[1, 2]], "int64"), array([5]), ints([2, 3], "int64"), **RANK
    )
    for ids in [ints(1), ints([[1, 0], [1, 1]], "int64"), ints([])]:
        yield call("nn.embedding_lookup", X, ids)
    yield Case("one-shard", lambda m, ids: m.nn.embedding_lookup([X], ids), ints([1]))


@each(gather_cases())
def test_gather_and_scatter(case):
    check(case)


S = np.s_
INDICES = [
    *[S[0], S[-1], S[1, 2], S[1, -2, 3], S[:], S[...], S[None], S[..., None], S[..., 1], S[0, ..., -1]],
    *[
        S[:, 1],
        S[:, 1:],
        S[:, :-1],
        S[:, -2:, 1:3],
        S[:, 2:1],
        S[:, 9:],
        S[:, -9:9],
        S[..., ::2],
        S[..., 1::9],
    ],
    *[S[::-1], S[..., ::-2], S[..., 2::-1], S[..., :0:-1], S[..., -1:-9:-1], S[..., 9:1:-2], S[..., 1:3:-1]],
    *[S[..., -9::-1], S[None, 1, None, :, None], S[:, None, ..., None, 0], S[0, 1, 2, ...], S[np.int64(1)]],
]


def indexing_cases():
    for index in INDICES:
        yield Case("index", lambda m, x, index: x[index], X, index)
    for index in [S[1], S[:, ::-1], S[..., 1:]]:
        yield Case("index", lambda m, x, index: x[index], EMPTY, index)
        yield Case("index", lambda m, x, index: x[index], LARGE, index)
    yield Case("scalar", lambda m, x: [x[None], x[...]], array(3))
    for shape in [(2,), (2, 3), (2, 3, 4)]:
        yield Case("mask", lambda m, x, mask: x[mask], X, data(shape, "bool"), **RANK)
    yield Case("by-array", lambda m, x: x[np.array(1)], X)
    yield Case("newaxis", lambda m, x: x[:, m.newaxis], X)
    for i in [Arg(1), Arg(-1), Arg(0, "int64")]:
        yield Case("by-tensor", lambda m, x, i: x[i], X, i)
    for bounds in [(1, 3, 1), (-1, 0, -2), (3, 1, 1)]:
        yield Case("by-tensors", lambda m, x, a, b, c: x[1, :, a:b:c], X, *map(Arg, bounds))
    yield Case("by-shape", lambda m, x: x[..., : m.shape(x)[1] - 1], X)
    yield Case("chained", lambda m, x: x[::-1][:, 1:][..., ::2][0] + 1, X)


@each(indexing_cases())
def test_indexing(case):
    check(case)
