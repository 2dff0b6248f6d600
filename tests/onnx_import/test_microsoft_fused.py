"""The GELU family, and products with the steps that onnxruntime's optimisers put into them."""

import itertools

import numpy as np
import pytest
from microsoft_oracle import Vendor, check_lacking, check_refused, giving
from onnx_oracle import FED, MODES, check, check_invalid, data, each, load, uniform

import hilt

X, BIAS = uniform((2, 3, 10), low=-6, high=6), uniform((10,))


def gelu(x):
    return Vendor("Gelu", x).in_onnxruntime()[0]


def gelus():
    for x in X, X[0, 0], X[:0]:
        yield from (Vendor(op, x, ulps=4) for op in ["Gelu", "FastGelu"])
        # onnxruntime's sigmoid is good to about an epsilon, which is multiplied by up to 6.
        yield Vendor("QuickGelu", x, ulps=8)
        yield from (Vendor(op, x, BIAS, ulps=4) for op in ["BiasGelu", "FastGelu"])
    yield from (Vendor("QuickGelu", X, alpha=alpha, ulps=8) for alpha in [1.0, -0.3])
    x, bias = X.astype("float16"), BIAS.astype("float16")
    yield from (Vendor(op, x, ulps=1) for op in ["Gelu", "QuickGelu"])
    yield from (Vendor(op, x, bias, ulps=1) for op in ["BiasGelu", "FastGelu"])
    first, second = np.split(X + BIAS, 2, axis=2)
    yield Vendor("BiasSplitGelu", X, BIAS, ulps=16, oracle=giving(lambda: first * gelu(second)))
    yield Vendor("BiasAdd", X, BIAS, skip := X[::-1].copy(), oracle=giving(lambda: X + BIAS + skip))


def matmuls():
    for flags in itertools.product([0, 1], repeat=4):
        shapes = []
        for matrix, transposed, second in zip([(4, 5), (5, 6)], flags[:2], flags[2:], strict=True):
            rows, columns = matrix[::-1] if transposed else matrix
            shapes.append((rows, 2, 3, columns) if second else (2, 3, rows, columns))
        attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
        yield Vendor("FusedMatMul", *map(data, shapes), alpha=0.25, **attributes)
    for a, b in [((5,), (2, 3, 5)), ((5,), (5,)), ((2, 1, 5, 4), (3, 6, 5))]:
        yield Vendor("FusedMatMul", data(a), data(b), transA=1, transB=1)
    # Beside a vector, onnxruntime reshapes A rather than transpose it.
    a, b = data((2, 5, 4)), data((5,))
    yield Vendor("FusedMatMul", a, b, transA=1, oracle=giving(lambda: a.swapaxes(1, 2) @ b))
    yield from (Vendor("FusedMatMul", data((3, 4), t), data((4, 2), t)) for t in ["float16", "float64"])
    yield Vendor("TransposeMatMul", data((4, 3)), data((4, 2)), transA=1, alpha=-2.0)


A, B = data((3, 4)), data((4, 5))


def gemms():
    parameters = {
        "": "Relu Sigmoid Tanh Softplus Softsign",
        "alpha": "LeakyRelu Elu Celu ThresholdedRelu",
        "alpha beta": "HardSigmoid ScaledTanh ParametricSoftplus",
        "alpha gamma": "Selu",
    }
    for keys, names in parameters.items():
        given = {f"activation_{key}": value for key, value in zip(keys.split(), [0.3, 0.7], strict=False)}
        for name in names.split():
            yield Vendor("FusedGemm", A, B, data((5,)), activation=name, ulps=4, **given)
    yield Vendor("FusedGemm", A, B, activation="Relu")
    options = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": -2.0}
    yield Vendor("FusedGemm", A.T.copy(), B.T.copy(), data((3, 1)), activation="Relu", **options)


IMAGE, FILTERS, SUMMED = data((2, 4, 6, 5)), data((6, 4, 3, 2)), data((2, 6, 4, 4))


def convolutions():
    for name in "Relu", "Sigmoid", "Tanh", "HardSwish":
        yield Vendor("FusedConv", IMAGE, FILTERS, data((6,)), activation=name, ulps=4)
    for name, values in [("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4]), ("Clip", [-1.0, 6.0])]:
        yield Vendor("FusedConv", IMAGE, FILTERS, activation=name, activation_params=values, ulps=4)
    yield Vendor("FusedConv", IMAGE, FILTERS, None, SUMMED)
    yield Vendor("FusedConv", IMAGE, FILTERS, data((6,)), SUMMED, activation="Relu")
    options = {"group": 2, "strides": [2], "dilations": [2], "pads": [1, 2], "kernel_shape": [3]}
    yield Vendor("FusedConv", data((1, 4, 9)), data((6, 2, 3)), activation="Relu", **options)
    yield Vendor("FusedConv", IMAGE, FILTERS, activation="Relu", auto_pad="SAME_LOWER")


@each([*gelus(), *matmuls(), *gemms(), *convolutions()])
def test_matches_onnxruntime(case):
    check(case)


@pytest.mark.parametrize(
    "case",
    [
        Vendor("FusedGemm", A, B, data((5,)), activation="Tanh"),
        Vendor("FusedMatMul", A, B, alpha=0.5),
        Vendor("FusedConv", IMAGE, FILTERS, data((6,)), SUMMED, activation="Relu"),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", MODES[3:5], ids=["static", "symbolic"])
def test_a_fused_product_is_one_kernel(case, mode):
    proto, feeds = case.build(18, mode)
    with hilt.Session(load(proto)) as sess:
        assert len(hilt.debug.profile(sess, "y", feeds).rows) == 1


@each(
    [
        Vendor("BiasGelu", X, BIAS[:1]),
        Vendor("FastGelu", X, BIAS[None]),
        Vendor("FusedMatMul", A, B, transBatchA=1),
        Vendor("FusedMatMul", A, B, transB=1),
        Vendor("FusedGemm", A, B),
        Vendor("FusedGemm", A, B, activation="LeakyRelu"),
        Vendor("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[0.0]),
        Vendor("FusedConv", IMAGE, FILTERS, None, SUMMED[:1]),
    ]
)
def test_invalid(case):
    check_invalid(case)


def test_what_has_no_cpu_kernel_is_checked_too():
    check_refused(Vendor("BiasSplitGelu", X[..., :9].copy(), BIAS[:9]), "parts")
    check_refused(Vendor("BiasAdd", X, BIAS, X[:1]), "skip")


def test_what_is_lacking_is_named():
    check_lacking(Vendor("FusedGemm", A, B, activation="Mish"), "Mish")
    check_lacking(Vendor("FusedConv", IMAGE, FILTERS, activation="Elu"), "Elu")
    check_lacking(Vendor("Gelu", X, approximate="tanh"), "approximate")


def test_another_opset_of_the_domain_is_refused():
    proto, _ = Vendor("Gelu", X).build(18, FED)
    proto.opset_import[-1].version = 2
    assert "version 2" in load(proto).unsupported_ops()[0]
