"""The first and second gradients of every differentiable op agree with finite differences."""

from functools import partial

import numpy as np
import pytest
from forms import check_first_order, check_second_order, floats

import hilt
from hilt import nn

V, M, T = floats(3), floats(2, 3), floats(2, 3, 2)
POSITIVE = floats(2, 3, low=0.5)
IMAGE, WIDE = floats(1, 4, 3, 2), floats(1, 5, 4, 1)
MASK = np.array([[True, False, True], [False, False, True]])
CASES = {}


def case(name, fn, *inputs, **options):
    name = "-".join([name, *(f"{key}={value}" for key, value in options.items())]).replace(" ", "")
    assert name not in CASES
    CASES[name] = partial(fn, **options), inputs


for name in ["negative", "abs", "sign", "square", "exp", "sin", "cos", "tanh", "sigmoid", "erf", "identity"]:
    case(name, getattr(hilt, name), M)
for name in ["floor", "ceil", "round", "zeros_like", "ones_like"]:
    case(name, lambda x, name=name: x * getattr(hilt, name)(x), M)
for name in ["sqrt", "rsqrt", "log", "log1p"]:
    case(name, getattr(hilt, name), POSITIVE)
for name in ["relu", "leaky_relu", "gelu", "silu", "softplus", "softmax", "log_softmax", "l2_loss"]:
    case(name, getattr(nn, name), M)
case("gelu", nn.gelu, M, approximate=True)
case("leaky_relu", nn.leaky_relu, M, alpha=1.5)
case("silu-beta", nn.silu, M, floats())
case("softmax", nn.softmax, T, axis=1)
case("log_softmax", nn.log_softmax, T, axis=0)

for name in ["add", "subtract", "multiply", "divide", "floormod", "pow", "maximum", "minimum"]:
    for left, right in [((2, 1), (3,)), ((), (2,)), ((2, 2), (1, 2))]:
        operands = floats(*left, low=0.7), floats(*right, low=0.7, seed=1)
        case(f"{name}-{left}-{right}", getattr(hilt, name), *operands)
    case(f"{name}-itself", lambda x, name=name: getattr(hilt, name)(x, x), POSITIVE[0])
case("floordiv", lambda x, y: x // y * x, M, POSITIVE)
case("pow-negative-base", lambda x: x**3.0 + x**2.0, M)
case("add_n", lambda x, y: hilt.add_n([x, y, x]), M, POSITIVE)
case("clip_by_value", hilt.clip_by_value, M, floats(3, low=-1, high=-0.5), floats(low=0.2, high=0.6))
case("where", partial(hilt.where, MASK), V, floats(2, 1))
case("where-wider-condition", partial(hilt.where, MASK), floats(), floats(seed=1))
case("bias_add", nn.bias_add, M, V)
case("bias_add", nn.bias_add, T, V, data_format="NCW")

for name in ["reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod"]:
    case(name, getattr(hilt, name), M)
    case(name, getattr(hilt, name), T, axis=[-1, 0])
    case(name, getattr(hilt, name), M, axis=1, keepdims=True)
    case(name, getattr(hilt, name), V, axis=[])
case("reduce_prod-zeros", hilt.reduce_prod, np.array([[0, 2, 1.5], [0, 0, 1.5], [0, 0, 0]]), axis=1)
for exclusive in (False, True):
    for reverse in (False, True):
        case("cumsum", hilt.cumsum, M, axis=-1, exclusive=exclusive, reverse=reverse)
case("top_k", lambda x: nn.top_k(x, 2).values, M)

case("matmul", hilt.matmul, M, floats(3, 2))
case("matmul", hilt.matmul, M, POSITIVE, transpose_a=True)
case("matmul", hilt.matmul, M, POSITIVE, transpose_b=True)
case("matmul-shared-right", hilt.matmul, T, M)
case("matmul-shared-left", hilt.matmul, M, T)
case("matmul-broadcast", hilt.matmul, floats(2, 1, 1, 2), floats(3, 2, 1))
for equation, *operands in [
    ("ij,kj->ki", M, POSITIVE),
    ("bij,bi->jb", T, M),
    ("...j,j->...", M, V),
    ("ij,k->i", M, V),
    ("ij,j,ijk->k", M, V, T),
    ("iji->j", T),
    ("iji->ij", T),
]:
    case(f"einsum-{equation}", partial(hilt.einsum, equation), *operands)

case("reshape", hilt.reshape, M, shape=[3, -1])
case("transpose", hilt.transpose, T, perm=[1, 2, 0])
case("expand_dims", hilt.expand_dims, M, axis=-2)
case("squeeze", hilt.squeeze, floats(2, 1, 2), axis=1)
case("broadcast_to", hilt.broadcast_to, floats(3, 1), shape=[2, 3, 2])
case("concat", lambda x, y: hilt.concat([x, y, x[:, :0], x], -1), M, floats(2, 1))
case("stack", lambda x, y: hilt.stack([x, y, x], 1), M, POSITIVE)
case("unstack", lambda x: hilt.multiply(*hilt.unstack(x, 3, 1)[::2]), M)
case("split", lambda x: hilt.split(x, 3, 1)[1], M)
case("split-sizes", lambda x: hilt.multiply(*hilt.split(x, [1, -1], 1)), M)
case("slice", hilt.slice, T, begin=[1, 1, 0], size=[1, -1, 1])
case("tile", hilt.tile, M, multiples=[2, 3])
case("reverse", hilt.reverse, T, axis=[0, 1])
case("roll", hilt.roll, M, shift=[1, -4], axis=[0, 1])
for mode in ["CONSTANT", "REFLECT", "SYMMETRIC"]:
    case("pad", hilt.pad, M, paddings=[[1, 0], [2, 1]], mode=mode)
case("pad-value", lambda x, value: hilt.pad(x, [[1, 2]], constant_values=value), V, floats())
case("fill", partial(hilt.fill, [2, 2]), floats())
case("linspace", lambda start, stop: hilt.linspace(start, stop, 4), floats(), floats(seed=1))
case("one_hot", lambda on, off: hilt.one_hot([0, 2], 3, on, off), floats(), floats(seed=1))
INDEXES = np.s_[-1, ::-1, 5:, -9:9, 2:1, (..., None, 1), (1, slice(None, None, 2)), (0, slice(-1, 0, -2))]
for index in INDEXES:
    case(f"index-{index}", lambda x, index=index: x[index], T)
case("boolean-mask", lambda x: x[MASK], T)
case("gather", hilt.gather, M, indices=[[1, 1], [0, 1]])
case("gather", hilt.gather, T, indices=[2, 0, 2], axis=1)
case("gather", hilt.gather, M, indices=1, axis=-1)
case("gather", hilt.gather, T, indices=[[2, 2], [0, 1]], axis=1, batch_dims=1)
case("gather", hilt.gather, T, indices=[[1, 1], [0, 1]], axis=2, batch_dims=1)
case("gather_nd", hilt.gather_nd, T, indices=[[1, 2], [0, 0], [1, 2]])
case("gather_nd", hilt.gather_nd, T, indices=[[2], [0]], batch_dims=1)
case("scatter_nd", lambda x: hilt.scatter_nd([[2], [2]], x, [4, 3]), M)
case("embedding_lookup", nn.embedding_lookup, M, ids=[1, 0, 1])

case("conv1d", nn.conv1d, floats(2, 4, 1), floats(3, 1, 2), stride=2, padding="SAME")
case("conv1d", nn.conv1d, floats(1, 2, 5), floats(2, 2, 1), stride=1, padding="VALID", data_format="NCW")
case("conv2d", nn.conv2d, IMAGE, floats(2, 2, 2, 1), strides=[2, 1], padding="SAME")
case("conv2d", nn.conv2d, WIDE, floats(2, 2, 1, 2), strides=1, padding="VALID", dilations=2)
case("conv2d-groups", nn.conv2d, IMAGE, floats(2, 1, 1, 4), strides=1, padding="VALID")
case("conv2d", nn.conv2d, WIDE, floats(3, 2, 1, 1), strides=2, padding=[[0, 0], [2, 0], [1, 1], [0, 0]])
for name in ["max_pool2d", "avg_pool2d"]:
    case(name, getattr(nn, name), WIDE, ksize=[3, 2], strides=2, padding="SAME")
    case(name, getattr(nn, name), IMAGE, ksize=2, strides=1, padding="VALID", data_format="NCHW")

case("softmax_cross_entropy", nn.softmax_cross_entropy_with_logits, POSITIVE, M)
case("softmax_cross_entropy", nn.softmax_cross_entropy_with_logits, POSITIVE, M, axis=0)
case("sparse_softmax_cross_entropy", partial(nn.sparse_softmax_cross_entropy_with_logits, [2, 0]), M)
case("sigmoid_cross_entropy", nn.sigmoid_cross_entropy_with_logits, POSITIVE / 2, M)

# These are smooth at zero, though the formulas that keep them from overflowing are not.
ZERO = np.array([0.0, -0.0, 1.0])
for name in ["softplus", "gelu", "silu", "softmax", "log_softmax"]:
    case(f"{name}-at-zero", getattr(nn, name), ZERO)
case("softmax-tie", nn.softmax, np.array([1.0, 1.0, 0.0]))
case("sigmoid_cross_entropy-at-zero", nn.sigmoid_cross_entropy_with_logits, POSITIVE[0] / 2, ZERO)
case("pow-at-zero", lambda x: x**1.0 + x**2.0 + x**3.0 + x**0.0, ZERO)
case("empty", lambda x, y: hilt.reduce_sum(x * y, 0) + y, floats(0, 3), V)
case("empty-matmul", hilt.matmul, floats(2, 0), floats(0, 2))


@pytest.mark.parametrize("name", CASES)
def test_first_order(name):
    check_first_order(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_second_order(name):
    check_second_order(*CASES[name])
