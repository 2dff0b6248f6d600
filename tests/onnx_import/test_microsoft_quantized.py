"""The operators that onnxruntime's 8-bit quantisers write."""

import re

import numpy as np
import pytest
from microsoft_oracle import DOMAIN, Vendor, check_lacking, check_refused, giving
from onnx import TensorProto, helper
from onnx_oracle import (
    FED,
    MODES,
    Case,
    array,
    assert_same,
    check,
    check_invalid,
    check_model,
    data,
    declare,
    each,
    load,
    model,
    node,
    run_onnxruntime,
    uniform,
)

import hilt

BYTES = ["uint8", "int8"]
PAIRS = [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")]


def octets(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.floor(uniform(shape, "float64", limits.min, limits.max + 1, seed)).astype(dtype)


def weights(shape, dtype, seed=0):
    """Of 7 bits, since onnxruntime's sums of larger ones saturate on a CPU without VNNI."""
    return np.asarray(octets(shape, dtype, seed) // 2)


def scales(shape=(), seed=0):
    return uniform(shape, low=0.01, high=0.03, seed=seed)


def linear(scale, zero, dtype):
    """A scale, and a zero point that is so far from the middle of the range."""
    return array(scale), array(zero + (128 if dtype == "uint8" else 0), dtype)


def to_floats():
    for a, b in [((3, 20), (20, 7)), ((2, 3, 20), (20, 7)), ((20,), (20, 7)), ((2, 3, 20), (2, 20, 7))]:
        for each_of in [(), (1,), (7,) if len(b) == 2 else (2, 1, 7)]:
            for left, right in PAIRS:
                w, scale, zero = weights(b, right), scales(each_of), weights(each_of, right, 1)
                given = octets(a, left), w, scales(seed=1), scale, octets((), left), zero, uniform((7,))
                yield Vendor("MatMulIntegerToFloat", *given, ulps=4)
                if left == "uint8":
                    yield Vendor("DynamicQuantizeMatMul", uniform(a), w, scale, zero, uniform((7,)), ulps=4)
    a, b = octets((3, 20), "uint8"), weights((20, 7), "int8")
    for pair in [((), ()), ((7,), ()), ((3, 1), ()), ((3, 1), (7,)), ((), (3, 1))]:
        yield Vendor("MatMulIntegerToFloat", a, b, *map(scales, pair), ulps=4)
    yield Vendor("MatMulIntegerToFloat", a, b[:, 0].copy(), scales(), scales(), ulps=4)
    for x in uniform((3, 20)), uniform((4, 20), low=1), np.zeros((5, 20), "float32"), uniform((0, 20)):
        yield Vendor("DynamicQuantizeMatMul", x, b, scales(), ulps=4)
    yield Vendor("DynamicQuantizeMatMul", uniform((3, 20)), b, scales(), None, uniform((7,)), ulps=4)


def gemms():
    for left, right in PAIRS:
        a = octets((5, 20), left), *linear(0.0213, 3, left)
        for each_of in (), (7,):
            b = weights((20, 7), right), scales(each_of), weights(each_of, right, 1)
            yield Vendor("QGemm", *a, *b, ulps=2)
            yield Vendor("QGemm", *a, *b, data((7,), "int32") * 999, *linear(0.171, -9, left), alpha=0.7)
    a = octets((20, 5), "uint8"), *linear(0.0213, 3, "uint8")
    b = weights((7, 20), "int8"), scales((7,)), np.zeros(7, "int8")
    for shape in (), (1, 7), (5, 1), (5, 7):
        yield Vendor("QGemm", *a, *b, data(shape, "int32") * 999, transA=1, transB=1, alpha=-1.5, ulps=2)


def elementwise():
    for dtype in BYTES:
        first, second, result = linear(0.0213, 3, dtype), linear(0.0377, -20, dtype), linear(0.0431, 7, dtype)
        x, every = octets((2, 3, 8), dtype), np.arange(256).astype(dtype)
        for op in "QLinearAdd", "QLinearMul":
            for shape in (2, 3, 8), (3, 1), ():
                yield Vendor(op, x, *first, octets(shape, dtype, 1), *second, *result)
        yield Vendor("QLinearSigmoid", every, *second, *linear(1 / 256, -128, dtype))
        yield Vendor("QLinearSigmoid", every, second[0], None, array(0.011), None)
        yield Vendor("QLinearLeakyRelu", every, *second, *first)
        yield Vendor("QLinearLeakyRelu", every, *second, *result, alpha=0.3)
        condition, y = data((3, 8), "bool"), octets((2, 1, 8), dtype)
        yield Vendor("QLinearWhere", condition, x, *first, y, *second, *result)
        yield Vendor("QLinearWhere", condition, x, *result, y, *second, *result)
        yield Vendor("QLinearConcat", *result, x, *first, y, *result, x, *second, axis=-2)
        for options in [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11}, {"opset": 11, "axis": 1}]:
            yield Vendor("QLinearSoftmax", x, *second, *linear(1 / 256, -128, dtype), **options)
        yield Vendor("QLinearSoftmax", x, *first, *linear(1 / 100.9, 5, dtype), opset=13, axis=0)
    for dtype in [*BYTES, "uint16", "int16"]:
        for each_of, options in [((), {}), ((3,), {"axis": 1}), ((4,), {"axis": -1})]:
            given = scales(each_of), data(each_of, dtype)
            yield Vendor("QuantizeLinear", uniform((2, 3, 4)), *given, **options)
            yield Vendor("DequantizeLinear", octets((2, 3, 4), dtype), *given, **options)
    yield Vendor("DequantizeLinear", data((5,), "int32"), scales())


def windows():
    for dtype in BYTES:
        given, x = (*linear(0.0213, 3, dtype), *linear(0.0131, -7, dtype)), octets((2, 4, 7, 4), dtype)
        for last in 0, 1:
            yield Vendor("QLinearGlobalAveragePool", x, *given, channels_last=last)
            yield Vendor("QLinearGlobalAveragePool", x[0], *given, channels_last=last)
            for options in [
                {},
                {"pads": [1, 0, 1, 1]},
                {"pads": [1, 0, 1, 1], "count_include_pad": 1},
                {"strides": [2, 2], "ceil_mode": 1},
                {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
                {"strides": [2, 1], "auto_pad": "SAME_UPPER"},
            ]:
                options |= {"kernel_shape": [3, 2], "channels_last": last}
                yield Vendor("QLinearAveragePool", x, *given, **options)
            for each_of in (), (6,):
                w = weights((6, 2, 3, 2), "int8"), scales(each_of) / 8, np.zeros(each_of, "int8")
                options = {"group": 2, "pads": [1, 0, 1, 1], "strides": [1, 2], "channels_last": last}
                bias = data((6,), "int32") * 99
                yield Vendor("QLinearConv", x, *given[:2], *w, *given[2:], bias, **options)
        yield Vendor("NhwcMaxPool", x, kernel_shape=[2, 3], strides=[2, 1], pads=[1, 1, 0, 1])


def embedding(dtype, segments=True, mask=True, ids=((3, 0, 8, 1), (2, 2, 5, 7)), **options):
    parts = [
        octets(shape, dtype, seed) for seed, shape in enumerate([(9, 12), (6, 12), (2, 12), (12,), (12,)])
    ]
    factors, zeros = [scales(seed=seed) for seed in range(5)], [octets((), dtype, seed) for seed in range(5)]
    if not segments:
        parts[2] = factors[2] = zeros[2] = None
    kinds = array([[0, 0, 1, 1], [0, 1, 1, 1]], "int32") if segments else None
    mask = array([[1, 1, 1, 1], [1, 1, 0, 0]], "int32") if mask else None
    given = array(ids, "int32"), kinds, *parts, mask, *factors, *zeros
    return Vendor("QEmbedLayerNormalization", *given, outputs=("y", "lengths"), ulps=16, **options)


EMBEDDINGS = [embedding("uint8"), embedding("int8", mask=False, epsilon=0.5), embedding("int8", False)]


@each([*to_floats(), *gemms(), *elementwise(), *windows(), *EMBEDDINGS])
def test_matches_onnxruntime(case):
    check(case)


A, B = octets((3, 20), "uint8"), weights((20, 7), "int8")
UNIT, SIGNED = linear(0.02, 0, "uint8"), linear(0.02, 0, "int8")


@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_a_zero_point_that_is_left_out_is_zero(op):
    """The schema allows that, but onnxruntime does not load it."""
    a, b, zero = (B[0], array(0.0213)), (B, array(0.0377)), array(0, "int8")
    stated = Vendor(op, *a, zero, *b, zero, array(0.0431), zero)
    check(Vendor(op, *a, None, *b, None, array([0.0431]), oracle=giving(lambda: stated.in_onnxruntime()[0])))


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_a_round_trip_through_four_bits(kind):
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", domain=DOMAIN, axis=0),
        node("DequantizeLinear", "q scale zero", "y", domain=DOMAIN, axis=0),
    ]
    given = {"scale": scales((3,)) * 12, "zero": helper.make_tensor("zero", kind, [3], [1, 7, 0])}
    proto = model(nodes, [declare("x", shape=[3, 9])], [declare("y", shape=[3, 9])], given, domains=[DOMAIN])
    proto.ir_version = 10
    check_model(proto, {"x": uniform((3, 9))})


def test_a_bias_comes_after_scales_for_each_row():
    """As in the graph that the optimiser has fused. onnxruntime scales the bias too."""
    given, bias = (A, B, scales((3, 1)), scales((7,))), uniform((7,))
    [product] = Vendor("MatMulIntegerToFloat", *given).in_onnxruntime()
    check(
        Vendor(
            "MatMulIntegerToFloat", *given, None, None, bias, ulps=8, oracle=giving(lambda: product + bias)
        )
    )


def lstm(dtype, per_column, steps=5, direction="bidirectional", lengths=None, state=True, **options):
    count, units = 2 if direction == "bidirectional" else 1, 4
    each_of = (count, 4 * units) if per_column else (count,)
    w, r = weights((count, 6, 4 * units), dtype), weights((count, units, 4 * units), dtype)
    zero = np.full(each_of, 60 if dtype == "uint8" else 0, dtype)
    x = uniform((steps, 3, 6), low=-1, high=2)
    x[-1] *= 2
    h, c = (uniform((count, 3, units), low=-1, high=1, seed=seed) for seed in range(2))
    rest = uniform((count, 8 * units)) / 4, lengths, h if state else None, c, uniform((count, 3 * units)) / 4
    given = x, w, r, *rest, scales(each_of) / 2, zero, scales(each_of, 1) / 2, zero
    options |= {"direction": direction, "hidden_size": units}
    return Vendor("DynamicQuantizeLSTM", *given, outputs=("y", "h", "c"), ulps=16, **options)


@each(lstm(dtype, per_column, steps=1, state=False) for dtype in BYTES for per_column in [False, True])
def test_an_lstm_with_no_hidden_state_to_round_matches_onnxruntime(case):
    check(case)


@each(
    [
        lstm("uint8", False, direction="forward"),
        lstm("uint8", True, direction="reverse", clip=0.8, input_forget=1),
        lstm("int8", False, lengths=array([4, 2, 3], "int32")),
        lstm("int8", True, activations=["Sigmoid", "Tanh", "Softsign"] * 2),
    ]
)
def test_an_lstm_rounds_its_input_but_not_its_state(case):
    x, w, r, *rest, w_scale, w_zero, r_scale, r_zero = case.operands

    def decoded(q, scale, zero):
        scale, zero = (part.reshape(len(q), 1, -1).astype("float32") for part in (scale, zero))
        return ((q - zero) * scale).transpose(0, 2, 1).copy()

    read = x[: len(x) if rest[1] is None else rest[1].max()]
    q, scale, zero = run_onnxruntime(*Case("DynamicQuantizeLinear", read, outputs="qsz").build(18, FED))
    x = np.concatenate([(q.astype("float32") - zero) * scale, x[len(read) :]])
    given = x, decoded(w, w_scale, w_zero), decoded(r, r_scale, r_zero), *rest
    plain = run_onnxruntime(*Case("LSTM", *given, outputs=case.outputs, **case.attributes).build(18, FED))
    for actual, exact, rounded in zip(case.in_hilt(), plain, case.in_onnxruntime(), strict=True):
        assert_same(actual, exact, case.ulps)
        # The state is within -1 and 1, so onnxruntime rounds it in steps of up to 2 / 255.
        np.testing.assert_allclose(actual, rounded, atol=2 / 255)


@pytest.mark.parametrize(
    "case",
    [
        Vendor("DynamicQuantizeMatMul", uniform((3, 20)), B, scales((7,)), None, uniform((7,))),
        Vendor("MatMulIntegerToFloat", A, B, scales(), scales((7,)), UNIT[1], None, uniform((7,))),
        Vendor("QGemm", A, *UNIT, B.T.copy(), *SIGNED, data((7,), "int32"), *UNIT, transB=1),
        lstm("uint8", True, direction="forward"),
    ],
    ids=lambda case: case.op,
)
def test_bytes_are_multiplied_as_bytes(case):
    proto, feeds = case.build(18, MODES[4])
    with hilt.Session(load(proto)) as sess:
        assert re.search(r"reads +uint8\[[^]]*\], packed int8", str(hilt.debug.explain(sess, "y", feeds)))


@each(
    [
        Vendor("MatMulIntegerToFloat", A, B, scales(), scales(), array([1, 2, 3], "uint8")),
        Vendor("MatMulIntegerToFloat", A, B, scales(), scales(), None, weights((3,), "int8")),
        Vendor("DynamicQuantizeMatMul", uniform((3, 19)), B, scales()),
        Vendor("DynamicQuantizeMatMul", uniform((3, 20)), B, scales((6,))),
        Vendor("QGemm", A, *UNIT, B, *SIGNED, data((2, 7), "int32")),
        Vendor("QGemm", A, *UNIT, B, scales((3,)), weights((3,), "int8")),
        Vendor("QGemm", A[None], *UNIT, B, *SIGNED),
        Vendor("QLinearAdd", A, scales((20,)), UNIT[1], A, *UNIT, *UNIT),
        Vendor("QLinearMul", A, *UNIT, A[:2], *UNIT, *UNIT),
        Vendor("QLinearSigmoid", A, *SIGNED, *UNIT),
        Vendor("QLinearSoftmax", A, *UNIT, *UNIT),
        Vendor("QLinearConcat", *UNIT, A, *UNIT, A, axis=0),
        Vendor("QLinearGlobalAveragePool", A, *UNIT, *UNIT),
        embedding("uint8", ids=[[3, 0, 9, 1], [2, 2, 5, 7]]),
        embedding("uint8", ids=[[3, 0, -1, 1], [2, 2, 5, 7]]),
        embedding("uint8", ids=[[3, 0, 1], [2, 2, 5]]),
        embedding("int8", False, False, ids=[[0] * 7]),
    ]
)
def test_invalid(case):
    check_invalid(case)


def test_what_does_not_suit_is_named():
    check_refused(Vendor("DynamicQuantizeMatMul", uniform((3, 20)), B, scales(), None, uniform((1,))), "bias")
    *given, r_scale, r_zero = (case := lstm("int8", True)).operands
    check_refused(
        Vendor(case.op, *given, r_scale[:, :4].copy(), r_zero, **case.attributes), "R needs a scale"
    )
    check_refused(Vendor(case.op, *given, r_scale, **case.attributes), "input 11 is missing")
    check_lacking(Vendor("QLinearReduceMean", A, *UNIT, *UNIT, axes=[0], keepdims=1), "QLinearReduceMean")
    check_refused(Vendor("QLinearAdd", A, *UNIT, A, *UNIT), "input 6 is missing")
