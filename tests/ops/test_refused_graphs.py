"""What TensorFlow refuses, Hilt refuses."""

import pytest
import tensorflow as tf
from samples import array, data
from tf_oracle import STATIC, Arg, Case, build, call, check_invalid, each

import hilt

X, V, IMAGE = data((2, 3)), data((3,)), data((1, 4, 4, 3))


def ints(values, dtype="int32"):
    return array(values, dtype)


def listed(name, *xs, **kwargs):
    return Case(name, lambda m, *xs: getattr(m, name)(list(xs), **kwargs), *xs)


INVALID = [
    call("add", X, data((2,))),
    call("multiply", data((0,)), V),
    call("less", X, data((3, 2))),
    call("equal", X, data((4,))),
    call("where", data((2,), "bool"), X, X),
    call("where", data((3,), "bool"), X),
    listed("add_n", X, V),
    listed("add_n"),
    *(call(f"math.{name}", ints([4, 2]), ints([1, 0])) for name in ["floordiv", "floormod"]),
    call("math.floordiv", ints([4], "uint8"), ints(0, "uint8")),
    call("pow", ints([2]), ints([-1])),
    call("zeros", Arg([2, -1])),
    call("fill", Arg([-1]), 1.0),
    call("fill", Arg([2]), V),
    call("fill", Arg([2**40, 2**40], "int64"), 1.0),
    call("range", Arg(0), Arg(5), Arg(0)),
    call("range", Arg(5), Arg(0), Arg(1)),
    call("range", Arg(0), Arg(5), Arg(-1)),
    call("range", ints([1, 2])),
    call("one_hot", ints([0]), Arg(-1)),
    call("one_hot", ints([0]), 2, axis=2),
    call("constant", [[1, 2], [3]]),
    *(call("reshape", X, Arg(shape)) for shape in [[5], [4, -1], [-1, -1], [-2, -3], [], [0, -1], [[2, 3]]]),
    *(call("transpose", X, Arg(perm)) for perm in [[0], [0, 0], [0, 2], [0, 1, 2]]),
    *(call("expand_dims", X, Arg(axis)) for axis in [3, -4]),
    *(call("squeeze", X, axis) for axis in [0, 2]),
    *(call("broadcast_to", X, Arg(shape)) for shape in [[3], [2, 4], [2, 1], [-1, 3]]),
    listed("concat", X, data((2, 4)), axis=0),
    listed("concat", X, V, axis=0),
    listed("concat", X, X, axis=2),
    listed("stack", X, data((3, 2))),
    listed("stack", X, X, axis=3),
    call("unstack", X, num=3),
    call("unstack", X, num=2, axis=2),
    call("split", X, 2, Arg(1)),
    call("split", X, 1, Arg(2)),
    *(call("split", X, Arg(sizes), 1) for sizes in [[1, 1], [2, 2], [-1, -1], [4, -1]]),
    *(call("slice", V, Arg(b), Arg(s)) for b, s in [([1], [3]), ([-1], [1]), ([4], [0]), ([0], [-2])]),
    call("slice", X, Arg([0]), Arg([1])),
    *(call("tile", X, Arg(multiples)) for multiples in [[2], [1, -1]]),
    *(call("pad", V, Arg(paddings)) for paddings in [[[-1, 0]], [1, 1], [[1, 1], [1, 1]]]),
    call("pad", V, Arg([[3, 0]]), "REFLECT"),
    call("pad", V, Arg([[0, 4]]), "SYMMETRIC"),
    call("pad", V, [[1, 1]], "SIDEWAYS"),
    *(call("reverse", X, Arg(axes)) for axes in [[2], [0, 0], [1, -1]]),
    call("roll", X, Arg(1), Arg(2)),
    call("roll", X, Arg([1, 1]), Arg([0])),
    *(call("gather", X, ints(indices)) for indices in [2, [0, -1], [2**31 - 1]]),
    call("gather", X, ints([2**32], "int64")),
    call("gather", X, ints([0]), axis=2),
    call("gather", X, ints([[0]] * 3), axis=1, batch_dims=1),
    call("gather", array(1), ints(0)),
    *(call("gather_nd", X, ints(indices)) for indices in [[[0, 3]], [[-1, 0]], [[0, 0, 0]]]),
    *(call("scatter_nd", ints(i), array([1]), Arg([3])) for i in [[[3]], [[-1]], [[0], [1]], [[0, 0]]]),
    call("nn.embedding_lookup", X, ints([2])),
    *(Case("index", lambda m, x, i: x[i], X, Arg(i)) for i in [2, -3]),
    Case("index-too-many", lambda m, x: x[0, 0, 0], X),
    Case("index-two-ellipses", lambda m, x: x[..., 0, ...], X),
    Case("index-zero-step", lambda m, x, step: x[::step], X, Arg(0)),
    *(call("reduce_sum", X, Arg(axis)) for axis in [2, -3, [0, 0], [1, -1]]),
    call("argmax", X, Arg(2)),
    call("argmin", data((2, 0)), Arg(1)),
    call("cumsum", X, Arg(2)),
    call("matmul", X, X),
    call("matmul", X, V),
    call("matmul", X, data((3, 2)), transpose_b=True),
    call("matmul", data((2, 2, 3)), data((3, 3, 2))),
    *(call("einsum", equation, X, X) for equation in ["ij,jk->ik", "ij,ij->k", "ijk,ij->i", "ij->i"]),
    call("einsum", "ii->i", X),
    call("nn.softmax", X, 2),
    call("nn.bias_add", X, data((2,))),
    call("nn.bias_add", X, data((1,))),
    call("nn.bias_add", X, X),
    *(call("nn.top_k", X, Arg(k)) for k in [4, -1]),
    call("nn.top_k", array(1)),
    call("nn.conv2d", IMAGE, data((2, 2, 2, 4)), 1, "SAME"),
    call("nn.conv2d", IMAGE, data((2, 2, 1, 4)), 1, "SAME"),
    call("nn.conv2d", IMAGE, data((7, 7, 3, 1)), 1, "VALID"),
    call("nn.conv2d", IMAGE, data((2, 3, 1)), 1, "SAME"),
    call("nn.conv2d", IMAGE, data((2, 2, 3, 1)), 0, "SAME"),
    call("nn.conv2d", IMAGE, data((2, 2, 3, 1)), [1, 1, 1], "SAME"),
    call("nn.conv2d", IMAGE, data((2, 2, 3, 1)), 1, "FULL"),
    call("nn.conv2d", IMAGE, data((2, 2, 3, 1)), 1, "SAME", dilations=0),
    call("nn.conv2d", IMAGE, data((2, 2, 3, 1)), 1, [[0, 0], [-1, 0], [0, 0], [0, 0]]),
    call("nn.max_pool2d", IMAGE, 0, 1, "VALID"),
    call("nn.max_pool2d", IMAGE, 7, 1, "VALID"),
    call("nn.avg_pool2d", X, 1, 1, "VALID"),
    call("random.normal", Arg([-1])),
    call("random.uniform", [2], dtype="int32"),
    call("random.uniform", [2], Arg(3), Arg(3), dtype="int32"),
]


@each(INVALID)
def test_invalid_arguments(case):
    check_invalid(case)


INT, BOOL, TEXT = data((2, 3), "int32"), data((2, 3), "bool"), data((2, 3), "string")
WRONG_TYPES = [
    *(call(name, X, INT) for name in ["add", "multiply", "divide", "maximum", "less", "equal"]),
    call("subtract", X, data((2, 3), "float64")),
    call("add", INT, data((2, 3), "int64")),
    call("matmul", X, data((3, 2), "float64")),
    call("where", BOOL, X, INT),
    call("where", X, X, X),
    listed("concat", X, INT, axis=0),
    Case("int-plus-float", lambda m, x: x + 1.5, INT),
    Case("float-plus-string", lambda m, x: x + "a", X),
    *(call(name, INT) for name in ["sqrt", "exp", "tanh", "sigmoid", "math.log", "nn.softmax"]),
    *(call(name, BOOL, BOOL) for name in ["add", "multiply", "less"]),
    *(call(name, TEXT) for name in ["negative", "reduce_sum", "nn.relu"]),
    call("reduce_sum", BOOL),
    call("reduce_all", X),
    call("logical_and", X, X),
    call("logical_not", INT),
    call("gather", X, array([0])),
    call("reshape", X, array([6])),
    call("reduce_sum", X, array(0)),
    call("one_hot", V, 3),
    Case("cond-on-identity", lambda m, x: m.cond(x == 1, lambda: x, lambda: -x), X),
    Case("index-by-float", lambda m, x: x[1.0], X),
    Case("index-by-list", lambda m, x: x[[0.5]], X),
    call("constant", 1.5, dtype="int32"),
    call("constant", "a", dtype="float32"),
    call("cast", X, "float33"),
]


@each(WRONG_TYPES)
def test_wrong_dtypes(case):
    for module in [tf, hilt]:
        with pytest.raises(TypeError):
            build(module, case.fn, case.inputs, STATIC)


@each(
    [
        call("add", X, data((2,))),
        call("matmul", X, X),
        call("reshape", X, [5]),
        call("reduce_sum", X, 2),
        call("squeeze", X, 0),
        listed("concat", X, data((2, 4)), axis=0),
        Case("index", lambda m, x: x[2], X),
    ]
)
def test_static_shape_errors_come_at_construction(case):
    for module, error in [(tf, ValueError), (hilt, hilt.errors.InvalidArgumentError)]:
        with pytest.raises(error):
            build(module, case.fn, case.inputs, STATIC)


def test_an_attribute_is_not_taken_for_an_equal_one_of_another_type():
    assert hilt.stack([V, V], 1).shape == (3, 2)
    with pytest.raises(ValueError, match="axis"):
        hilt.stack([V, V], 1.0)
