"""What can be fed, how it is converted, and that nothing aliases the caller's arrays."""

import tempfile

import ml_dtypes
import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, "float16", "float32", "float64"]


def echo(sess, dtype, value):
    x = hilt.placeholder(getattr(hilt, dtype))
    return sess.run(hilt.identity(x), {x: value})


def unaligned(array):
    buffer = np.zeros(array.nbytes + 1, np.uint8)
    view = buffer[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def record_field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def mapped(array):
    with tempfile.TemporaryFile() as file:
        file.write(b"odd" + array.tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r", 3, array.shape)


LAYOUTS = {
    "mapped": mapped,
    "contiguous": lambda a: a,
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "strided": lambda a: a[:, ::2, 1::2],
    "reversed": lambda a: a[::-1, :, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0, 1], (5, 4)),
    "read_only": lambda a: np.frombuffer(a.tobytes(), a.dtype),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "swapped_strided": lambda a: a.astype(a.dtype.newbyteorder())[:, ::-2],
    "unaligned": unaligned,
    "record_field": record_field,
    "empty": lambda a: a[:, :0],
    "rank_0": lambda a: a[1, 2, 3, ...],
}


class Producer:
    """Offers an array through DLPack and in no other way."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["int16", "int64", "float32", "float64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_can_be_fed_or_put(sess, layout, dtype):
    value = LAYOUTS[layout](np.arange(24, dtype=dtype).reshape(2, 3, 4))
    expected = value.astype(dtype)
    x = hilt.placeholder(getattr(hilt, dtype))
    np.testing.assert_array_equal(sess.run(x + x, {x: value}), expected + expected, strict=True)
    np.testing.assert_array_equal(sess.put(value).numpy(), expected, strict=True)


@pytest.mark.parametrize("target", NUMBERS)
def test_small_whole_numbers_convert_from_every_dtype(sess, target):
    for source in NUMBERS:
        got = echo(sess, target, np.array([0, 1, 127], source))
        np.testing.assert_array_equal(got, np.array([0, 1, 127], target), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_limits(sess, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert echo(sess, dtype, [low, high]).tolist() == [low, high]
    assert echo(sess, dtype, high).tolist() == high
    for outside in (low - 1, high + 1, [0, high + 1], np.array([high + 1], np.float64)):
        with pytest.raises(InvalidArgumentError):
            echo(sess, dtype, outside)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("bool", True, True),
        ("bool", [[True], [False]], [[True], [False]]),
        ("int32", 2.0, 2),
        ("int32", ((1, 2), (3, 4)), [[1, 2], [3, 4]]),
        ("int32", [np.array([1, 2]), np.array([3, 4])], [[1, 2], [3, 4]]),
        ("int32", [], []),
        ("int32", np.int64(-7), -7),
        ("int64", 2**53 + 1, 2**53 + 1),
        ("int64", [2**53 + 1, 2.0], [2**53 + 1, 2]),
        ("int64", np.array(-(2.0**63)), -(2**63)),
        ("uint8", -0.0, 0),
        ("float32", 3, 3.0),
        ("float32", 0.1, 0.10000000149011612),
        ("float32", np.array([0.1]), [0.10000000149011612]),
        ("float32", 2**24 + 1, 2.0**24),
        ("float32", [np.inf, -np.inf], [np.inf, -np.inf]),
        ("float64", 0.1, 0.1),
        ("float16", 0.1, 0.0999755859375),
        ("float16", np.array([1 + 2**-11 + 2**-30]), [1 + 2**-10]),  # Rounded once, not twice.
    ],
    ids=repr,
)
def test_conversions(sess, dtype, value, expected):
    got = echo(sess, dtype, value)
    assert (got.dtype, got.tolist()) == (np.dtype(dtype), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 1.5),
        ("int32", [1, 2.5]),
        ("int32", np.array([1.0, 2.5], np.float32)),
        ("int32", float("nan")),
        ("int64", np.array([np.inf])),
        ("int32", np.array([2**31])),
        ("int64", np.array([2**63], np.uint64)),
        ("uint64", np.array([-1])),
        ("uint8", np.int8(-1)),
        ("float32", "1.5"),
        ("float32", np.array([1 + 2j])),
        ("float32", [[1.0], [1.0, 2.0]]),
        ("float32", None),
        ("float32", {"a": 1}),
        ("string", 3),
        ("resource", 3),
    ],
    ids=repr,
)
def test_values_that_do_not_convert(sess, dtype, value):
    with pytest.raises(InvalidArgumentError):
        echo(sess, dtype, value)
    assert echo(sess, "int32", 1) == 1


def test_special_floats_keep_their_bits(sess):
    value = np.array([np.nan, -0.0, 1e-45, -np.inf], np.float32)
    assert echo(sess, "float32", value).tobytes() == value.tobytes()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("é", b"\xc3\xa9"),
        (b"\xff\0", b"\xff\0"),
        ([["a", ""], [b"bc", "d"]], [[b"a", b""], [b"bc", b"d"]]),
        (np.array(["a", "é"]), [b"a", b"\xc3\xa9"]),
        (np.array([b"a", b"bc"]), [b"a", b"bc"]),
        (np.array([b"a\0", "b"], object)[::-1], [b"b", b"a\0"]),
    ],
    ids=repr,
)
def test_strings_come_back_as_bytes(sess, value, expected):
    assert np.asarray(echo(sess, "string", value), object).tolist() == expected


def test_a_string_array_comes_back_as_objects(sess):
    assert echo(sess, "string", ["a", "bc"]).dtype == object


def test_bfloat16(sess):
    value = np.array([1.5, -2.0, 3.140625], ml_dtypes.bfloat16)
    for source in (value, [1.5, -2, 3.14159], np.array([1.5, -2, 3.14159], np.float32), sess.put(value)):
        got = echo(sess, "bfloat16", source)
        assert (got.dtype, got.tobytes()) == (value.dtype, value.tobytes())
    assert echo(sess, "float32", value[::-1]).tolist() == [3.140625, -2.0, 1.5]
    assert echo(sess, "int32", value[1:2]).tolist() == [-2]
    with pytest.raises(InvalidArgumentError):
        echo(sess, "int32", value)


@pytest.mark.parametrize("dtype", ["bool", *NUMBERS])
def test_dlpack_producers(sess, dtype):
    array = (np.arange(12) % 5).astype(dtype).reshape(3, 4)
    for value in (array, array.T, array[1:, ::2]):
        np.testing.assert_array_equal(echo(sess, dtype, Producer(value)), value, strict=True)


def test_a_dlpack_producer_needs_exactly_the_right_dtype(sess):
    with pytest.raises(InvalidArgumentError, match="float64"):
        echo(sess, "float32", Producer(np.ones(2)))


# Ops that a runtime is tempted to answer with the very buffer that it was given.
VIEWS = {
    "itself": lambda t: t,
    "identity": lambda t: hilt.identity(t),
    "reshape": lambda t: hilt.reshape(t, [-1]),
    "transpose": lambda t: hilt.transpose(t),
    "slice": lambda t: t[1:],
    "cast": lambda t: hilt.cast(t, hilt.float32),
    "broadcast": lambda t: hilt.broadcast_to(t, [2, 64, 64]),
}


def ones():
    """A matrix on a 64-byte boundary, which any kernel could borrow."""
    buffer = np.ones(64 * 64 + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + 64 * 64].reshape(64, 64)


@pytest.mark.parametrize("wrap", [np.asarray, Producer], ids=["numpy", "dlpack"])
@pytest.mark.parametrize("view", VIEWS)
def test_changing_a_fed_array_changes_no_result(sess, view, wrap):
    x = hilt.placeholder(hilt.float32, [64, 64])
    y, value = VIEWS[view](x), ones()
    fetched = sess.run(y, {x: wrap(value)})
    kept = sess.run(hilt.keep(y), {x: wrap(value)})
    stored = sess.run(hilt.get_session_handle(y), {x: wrap(value)})
    value[...] = -1
    for result in (fetched, kept.numpy(), stored.numpy()):
        assert np.unique(result).tolist() == [1]


def test_put_and_constant_copy_their_array(sess):
    value = ones()
    handle, constant = sess.put(value), hilt.constant(value)
    value[...] = -1
    assert (handle.numpy().sum(), sess.run(constant).sum()) == (4096, 4096)


@pytest.mark.parametrize("source", ["array", "handle", "constant", "folded"])
@pytest.mark.parametrize("view", VIEWS)
def test_writing_to_a_fetched_array_changes_nothing_else(sess, view, source):
    if source in ("array", "handle"):
        x = hilt.placeholder(hilt.float32, [64, 64])
        feeds = {x: ones() if source == "array" else sess.put(ones())}
    else:
        x, feeds = hilt.constant(ones()) if source == "constant" else hilt.abs(hilt.constant(-ones())), {}
    y = VIEWS[view](x)
    fetched = sess.run(y, feeds)
    fetched[...] = np.arange(fetched.size).reshape(fetched.shape)
    assert fetched.ravel().tolist() == list(range(fetched.size))  # No two elements share a place.
    assert np.unique(sess.run(y, feeds)).tolist() == [1]


def test_results_of_one_run_do_not_alias_each_other(sess):
    x = hilt.placeholder(hilt.float32, [2])
    y = x + 1
    *arrays, kept = sess.run([y, y, hilt.identity(y), hilt.reshape(y, [1, 2]), hilt.keep(y)], {x: [1, 2]})
    for array in arrays:
        assert array.ravel().tolist() == [2, 3]
        array[...] = 0
    assert kept.numpy().tolist() == [2, 3]


def test_results_outlive_later_runs_and_the_session(sess):
    x = hilt.placeholder(hilt.float32, [64, 64])
    y = x + 1
    results = [sess.run(y, {x: ones() * i}) for i in range(5)]
    sess.close()
    assert [np.unique(result).tolist() for result in results] == [[1], [2], [3], [4], [5]]


def test_a_run_never_writes_to_its_feeds(sess):
    x = hilt.placeholder(hilt.float32, [64, 64])
    y = hilt.nn.relu(-x + 3) * 2
    value = ones()
    handle = sess.put(value)
    for feed in (value, Producer(value), handle, handle.resource_handle):
        assert np.unique(sess.run(y, {x: feed})).tolist() == [4]
    assert (value.sum(), handle.numpy().sum()) == (4096, 4096)


def test_any_byte_but_zero_is_true(sess):
    x = hilt.placeholder(hilt.bool)
    assert sess.run(hilt.cast(x, hilt.int32), {x: np.uint8([1, 2, 0]).view(bool)}).tolist() == [1, 1, 0]
