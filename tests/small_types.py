"""The small types, and values that try their conversions."""

import re

import ml_dtypes
import numpy as np
import onnx

INTS = ["int4", "uint4", "int2", "uint2"]
BYTE_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SIGNED_FLOATS = [*BYTE_FLOATS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
POWERS = "float8_e8m0fnu"
SMALL = [*INTS, *SIGNED_FLOATS, POWERS]
# The elements and the bytes in a block of each GGUF format, from the table in ONNX's specification.
BLOCKS = {
    name: (int(elements), int(size))
    for name, elements, size in re.findall(
        r"gguf:(\w+) \| \w+ \| (\d+) \| (\d+)", onnx.defs.get_schema("DequantizePacked").doc
    )
}
WITH_CODEBOOKS = [name for name in BLOCKS if name.startswith(("iq1", "iq2", "iq3"))]


def bits(dtype):
    return (ml_dtypes.iinfo if dtype in INTS else ml_dtypes.finfo)(dtype).bits


def every(dtype):
    """Each of its codes."""
    return np.arange(2 ** bits(dtype), dtype=np.uint8).view(dtype)


def drawn(shape, dtype, seed=0):
    """Finite values."""
    values = every(dtype)
    return np.random.default_rng(seed).choice(values[np.isfinite(values.astype("float32"))], shape)


def edges(dtype, wide="float32"):
    """Each value of `dtype`, each tie between two, the `wide` floats beside those, and some out of range."""
    values = np.unique(every(dtype).astype("float64"))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [0, 1e-30, 1e9, np.inf]]).astype(
            wide
        )
        beside = [np.nextafter(points, np.array(end, wide)) for end in (-np.inf, np.inf)]
    points = np.concatenate([points, *beside, np.array([np.nan], wide)])
    return np.concatenate([points, -points])


def assert_identical(actual, expected):
    """The same values, zeros of the same sign, and NaN in the same places."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.name in SMALL:
        assert actual.view(np.uint8).max(initial=0) < 2 ** bits(actual.dtype.name)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))
