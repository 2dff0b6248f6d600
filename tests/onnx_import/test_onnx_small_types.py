"""Integers of under 8 bits and floats of up to 8, against ml_dtypes, onnxruntime and onnx's evaluator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_oracle import (
    EVERY,
    Case,
    arg,
    array,
    data,
    declare,
    each,
    load,
    model,
    node,
    onnx_type,
    run_hilt,
    run_onnxruntime,
    run_reference,
    uniform,
)
from small_types import (
    BYTE_FLOATS,
    INTS,
    POWERS,
    SIGNED_FLOATS,
    SMALL,
    assert_identical,
    bits,
    drawn,
    edges,
    every,
)

import hilt
from hilt.errors import FailedPreconditionError, InvalidArgumentError

OPSET = 28
NARROW = [dtype for dtype in SMALL if bits(dtype) < 8]


def results(case):
    """Hilt's first result, with the operands fed and with them constant."""
    return [run_hilt(*case.build(OPSET, mode))[0] for mode in case.modes()]


def check(case, expected=None):
    if expected is None:
        (expected,) = run_reference(*case.build(OPSET, case.modes()[0]))
    for actual in results(case):
        assert_identical(actual, expected)


def in_onnxruntime(case):
    """Its result as `float32`, since onnxruntime cannot give the small types to Python."""
    proto, feeds = case.build(25, case.modes()[-1])
    proto.graph.node.append(node("Cast", "y", "wide", to=onnx_type("float32")))
    proto.graph.output[0].name = "wide"
    return run_onnxruntime(proto, feeds)[0]


@pytest.mark.parametrize("dtype", SMALL)
def test_every_code_is_decoded(dtype):
    for wide in "float32", "float64", "float16", "bfloat16", "bool":
        with np.errstate(all="ignore"):
            check(Case("Cast", every(dtype), to=onnx_type(wide)), every(dtype).astype("float32").astype(wide))


@pytest.mark.parametrize("dtype", INTS)
def test_integers_wrap(dtype):
    for other in "int8", "uint8", "int32", "int64", "uint64", "bool", *INTS:
        values = np.arange(-300, 300).astype(other)
        check(Case("Cast", values, to=onnx_type(dtype)), values.astype("int64").astype(dtype))
        check(Case("Cast", every(dtype), to=onnx_type(other)), every(dtype).astype("int64").astype(other))


@pytest.mark.parametrize("wide", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", INTS + SIGNED_FLOATS)
def test_floats_are_encoded(dtype, wide):
    for saturate in 0, 1:
        check(Case("Cast", edges(dtype, wide), to=onnx_type(dtype), saturate=saturate))


@pytest.mark.parametrize("dtype", BYTE_FLOATS)
def test_cast_like_saturates_by_default(dtype):
    case = Case("CastLike", edges(dtype), every(dtype))
    check(case, in_onnxruntime(Case("Cast", edges(dtype), to=onnx_type(dtype))).astype(dtype))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_rounding_to_powers(mode, saturate):
    values, attributes = edges(POWERS), {"to": onnx_type(POWERS), "saturate": saturate, "round_mode": mode}
    expected = in_onnxruntime(Case("Cast", values, **attributes)).astype("float64").astype(POWERS)
    for wide in "float32", "float64":
        check(Case("Cast", values.astype(wide), **attributes), expected)
    doubles = edges(POWERS, "float64")
    check(Case("Cast", doubles[(doubles >= 2.0**-127) & (doubles <= 2.0**127)], **attributes))


def test_casts_between_small_floats_and_from_integers():
    for dtype in SIGNED_FLOATS:
        check(Case("Cast", np.arange(-600, 600), to=onnx_type(dtype), saturate=0))
        source = drawn(99, "float8_e5m2")
        check(Case("Cast", source, to=onnx_type(dtype), saturate=0), source.astype("float32").astype(dtype))


def grains(dtype):
    """Scales and zero points for a `[4, 10]`: for all of it, along an axis, and for blocks."""
    for shape, attributes in ((), {}), ((10,), {}), ((4,), {"axis": 0}), ((4, 3), {"block_size": 4}):
        zero = np.zeros(shape, dtype) if dtype in SIGNED_FLOATS else np.asarray(drawn(shape, dtype, 1))
        yield uniform(shape, low=0.2, high=0.9), zero, attributes


@pytest.mark.parametrize("dtype", INTS + SIGNED_FLOATS)
def test_quantisation(dtype):
    x = uniform((4, 10)) ** 13 if dtype in BYTE_FLOATS else uniform((4, 10), low=-9, high=9)
    for scale, zero, attributes in grains(dtype):
        for case in (
            Case("QuantizeLinear", x, scale, zero, **attributes),
            Case("QuantizeLinear", x, scale, output_dtype=onnx_type(dtype), saturate=0, **attributes),
            Case("DequantizeLinear", drawn((4, 10), dtype), scale, zero, **attributes),
            Case("DequantizeLinear", drawn((4, 10), dtype), scale.astype("float16"), **attributes),
        ):
            check(case)


def test_scales_that_are_powers():
    scale, attributes = array([[0.25, 4], [1, 2.0**-9]], POWERS), {"block_size": 32}
    codes, wide = drawn((2, 64), "float4_e2m1fn"), onnx_type("float32")
    values = codes.astype("float32") * scale.astype("float32").repeat(32, 1)
    check(Case("DequantizeLinear", codes, scale, output_dtype=wide, **attributes), values)
    check(Case("QuantizeLinear", values, scale, output_dtype=onnx_type(codes.dtype), **attributes), codes)


def test_a_product_of_8_bit_floats():
    dtype, scale = "float8_e4m3fn", array(0.5)
    a, b, zero = data((3, 4)), data((4, 5), seed=1), np.zeros((), dtype)
    case = Case("QLinearMatMul", a.astype(dtype), scale, zero, b.astype(dtype), scale, zero, scale, zero)
    for actual in results(case):
        np.testing.assert_array_equal(actual, (a @ b / 2).astype(dtype), strict=True)


def movements(dtype):
    x = drawn((2, 3, 5), dtype)
    yield Case("Transpose", x, perm=[2, 0, 1])
    yield Case("Reshape", x, arg([5, -1]))
    yield Case("Pad", x, arg([0, 1, 2, 0, 0, 1]), x[0, 0, :1].reshape(()))
    yield Case("Pad", x, arg([0, 1, 2, 0, 0, 1]), mode="wrap")
    yield Case("Concat", x, x, axis=1)
    yield Case("Gather", x, array([4, 0, -1], "int64"), axis=2)
    yield Case("Where", data((5,), "bool"), x, x[::-1])
    yield Case("ScatterElements", x[0], array([[2, 0, 1, 1, 0]], "int64"), x[1, :1])
    yield Case("TensorScatter", x, x[::-1, :1], array([2, 0], "int64"))
    yield Case("ConstantOfShape", arg([2, 3]), value=numpy_helper.from_array(x[0, 0, :1]))
    yield Case("Shape", x)


@each(case for dtype in ("int4", "float8_e5m2fnuz") for case in movements(dtype))
def test_movement(case):
    check(case)


@pytest.mark.parametrize("dtype", BYTE_FLOATS)
def test_what_is_not_finite(dtype):
    check(Case("IsNaN", every(dtype)), np.isnan(every(dtype).astype("float32")))
    check(Case("IsInf", every(dtype)), np.isinf(every(dtype).astype("float32")))


def arithmetic(x):
    for op in "Neg", "Relu", "Softmax", "ReduceMax", "ReduceSum", "ReduceMean", "ArgMax", "Det", "NonZero":
        yield Case(op, x)
    for op in "Add", "Equal", "Less", "MatMul", "Gemm", "Pow", "Max", "LayerNormalization", "MatMulInteger":
        yield Case(op, x, x)
    yield Case("Pow", array(2), x)
    yield Case("Conv", x[None, None], x[None, None])
    yield Case("ScatterElements", x, array([[0, 1]], "int64"), x[:1], reduction="add")


@each(case for dtype in ("uint4", "float8_e4m3fn") for case in arithmetic(drawn((2, 2), dtype)))
def test_there_is_no_arithmetic(case):
    for mode in case.modes():
        with pytest.raises(TypeError, match=case.operands[-1].dtype.name) as raised:
            run_hilt(*case.build(OPSET, mode))
        assert isinstance(raised.value, InvalidArgumentError)


@each(
    [
        Case("DequantizeLinear", drawn((2, 8), "int4"), uniform((2, 3)), block_size=4),
        Case("DequantizeLinear", drawn((2, 8), "int4"), uniform((1, 2)), block_size=4),
        Case("DequantizeLinear", drawn((2, 8), "int4"), array(1), array(1, "uint4")),
        Case("DequantizeLinear", drawn((2, 8), "int4"), array(1, POWERS)),
        Case("QuantizeLinear", uniform((2, 8)), uniform((2, 1)), block_size=4),
        Case("QuantizeLinear", uniform((2, 8)), array(1), output_dtype=onnx_type(POWERS)),
        Case("BitCast", every("int4"), to=onnx_type("uint8")),
        Case("BitCast", data((2,)), to=onnx_type("float16")),
    ]
)
def test_what_does_not_fit(case):
    for mode in case.modes():
        with pytest.raises(InvalidArgumentError):
            run_hilt(*case.build(OPSET, mode))


def test_bit_casts():
    dtypes = [np.dtype(name) for name in [*EVERY[:-1], "bfloat16", *SMALL]]
    width = {dtype: bits(dtype.name) if dtype.name in SMALL else 8 * dtype.itemsize for dtype in dtypes}
    for source in dtypes:
        x = every(source.name) if source.name in SMALL else uniform((9,), low=0, high=99).astype(source)
        for target in (dtype for dtype in dtypes if width[dtype] == width[source]):
            for actual in results(Case("BitCast", x, to=onnx_type(target))):
                assert (actual.dtype, actual.tobytes()) == (target, x.tobytes())


def test_the_bits_of_a_half_are_those_of_its_rounding():
    nodes = [node("Mul", "x x", "square"), node("BitCast", "square", "y", to=onnx_type("uint16"))]
    x = uniform((99,), "float16")
    proto = model(nodes, [declare("x", "float16")], [declare("y", "uint16")], opset=OPSET)
    assert_identical(run_hilt(proto, {"x": x})[0], (x * x).view("uint16"))


def holding(tensor):
    nodes = [node("Transpose", "w", "turned"), node("Cast", "turned", "y", to=onnx_type("float32"))]
    return model(nodes, [], [declare("y")], {"w": tensor}, opset=OPSET)


@pytest.mark.parametrize("shape", [(), (0,), (3, 3), (7, 2), (391, 681)], ids=str)
@pytest.mark.parametrize("dtype", [*NARROW, "float8_e4m3fn"])
def test_constants_wherever_they_are(tmp_path, dtype, shape):
    values, path = np.asarray(drawn(shape, dtype)), tmp_path / "model.onnx"
    raw, listed = (
        numpy_helper.from_array(values, "w"),
        helper.make_tensor("w", onnx_type(dtype), shape, values),
    )
    assert not listed.raw_data
    for tensor, is_external in (raw, False), (listed, False), (raw, True):
        onnx.save(holding(tensor), path, save_as_external_data=is_external, size_threshold=0)
        stored, wide = hilt.Session(hilt.load(path)).run(["w", "y"])
        assert_identical(stored, values)
        assert_identical(wide, values.T.astype("float32"))


def test_an_attribute_in_external_data(tmp_path):
    value = numpy_helper.from_array(array([-3], "int4"), "value")
    proto = model([node("ConstantOfShape", "s", "y", value=value)], [], [declare("y", "int4")], {"s": [3]})
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert_identical(hilt.Session(hilt.load(tmp_path / "m.onnx")).run("y"), array([-3] * 3, "int4"))


def test_a_large_constant_stays_in_its_file(tmp_path):
    tensor, path = numpy_helper.from_array(drawn((256, 256), "uint4"), "w"), tmp_path / "model.onnx"
    onnx.save(holding(tensor), path)
    graph = hilt.load(path)
    path.write_bytes(path.read_bytes().replace(tensor.raw_data, tensor.raw_data[::-1]))
    with pytest.raises(FailedPreconditionError, match="has changed"):
        hilt.Session(graph).run("y")


@pytest.mark.parametrize("count", [21, 99_999])
@pytest.mark.parametrize("dtype", NARROW)
def test_packed_sizes_must_agree_with_shapes(tmp_path, dtype, count):
    values, path = drawn(count, dtype), tmp_path / "model.onnx"
    raw, listed = (
        numpy_helper.from_array(values, "w"),
        helper.make_tensor("w", onnx_type(dtype), [count], values),
    )
    for tensor, is_external in (raw, False), (listed, False), (raw, True):
        for tensor.dims[0] in count - 4, count + 4, count * bits(dtype) // 8:
            onnx.save(holding(tensor), path, save_as_external_data=is_external, size_threshold=0)
            with pytest.raises(InvalidArgumentError, match=r"takes \d+ bytes"):
                hilt.load(path)


@pytest.mark.parametrize("dtype", NARROW)
def test_the_unused_bits_of_a_feed_are_read_as_by_ml_dtypes(dtype):
    x = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    proto = model([node("Cast", "x", "y", to=onnx_type("float32"))], [declare("x", dtype)], [declare("y")])
    assert_identical(hilt.Session(load(proto)).run("y", {"x": x}), x.astype("float32"))
