"""Operands for tests of ops, and comparing their results."""

import zlib

import ml_dtypes
import numpy as np

HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTS
EVERY = [*NUMBERS, "bool", "string"]
NAN, INF = float("nan"), float("inf")


def np_dtype(name):
    return np.dtype({"bfloat16": ml_dtypes.bfloat16, "string": object}.get(name, name))


def dtype_name(array):
    return "string" if array.dtype == object else array.dtype.name


def array(values, dtype="float32"):
    return np.array(values, np_dtype(dtype))


def _rng(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def data(shape, dtype="float32", seed=0):
    """Small values whose sums and products are exact, so that the order of summation does not matter."""
    rng = _rng(shape, seed)
    if dtype == "string":
        words = array([b"", b"a", b"nul\0", "żółw".encode(), b"\xff\xfe", b"long " * 9, b"b", b"c"], dtype)
        return np.asarray(words[rng.integers(0, len(words), shape)], object)
    if dtype == "bool":
        return np.asarray(rng.integers(0, 2, shape), bool)
    if dtype in HALVES:
        return np.asarray(rng.integers(-3, 4, shape)).astype(np_dtype(dtype))
    values = rng.integers(0 if dtype in UNSIGNED else -9, 10, shape)
    return np.asarray(values / 4 if dtype in FLOATS else values).astype(dtype)


def uniform(shape, dtype="float32", low=-3.0, high=3.0, seed=0):
    """Floats that use the whole mantissa."""
    return np.asarray(_rng(shape, seed).uniform(low, high, shape)).astype(np_dtype(dtype))


def nonzero(values):
    return np.where(values == 0, values.dtype.type(3), values)


def extremes(dtype):
    """The awkward values of a dtype. Subnormals are left out, as TensorFlow flushes them to zero."""
    if dtype in FLOATS:
        return array([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 2, 3, -7], dtype)
    info = np.iinfo(dtype)
    negative = [-1, -2, -7, info.min + 1, info.min] if dtype in SIGNED else []
    return array([0, 1, 2, 7, info.max - 1, info.max, *negative], dtype)


def assert_same(actual, expected, *, ulps=0, atol=0, signed_zeros=False):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if dtype_name(expected) not in FLOATS:
        np.testing.assert_array_equal(actual, expected)
        return
    eps = float(ml_dtypes.finfo(expected.dtype).eps)
    if dtype_name(expected) in HALVES:  # these are computed in float32, so only the last rounding differs
        ulps, atol = min(ulps, 2), min(atol, 2)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not np.array_equal(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=ulps * eps, atol=atol * eps)
    if signed_zeros:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), "sign of zero")
