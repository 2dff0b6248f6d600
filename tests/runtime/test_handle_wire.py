"""ResourceHandle as a value, and its wire form against bytes that TensorFlow wrote and read."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hilt
from hilt.errors import InvalidArgumentError

VECTORS = json.loads((Path(__file__).parents[1] / "fixtures" / "handle_vectors.json").read_text("utf-8"))
REPEATABLE = settings(derandomize=True, deadline=None, max_examples=150)

SHAPES = st.none() | st.lists(st.integers(-1, 2**63 - 1), max_size=4).map(tuple)
FIELDS = st.fixed_dictionaries(
    {
        "device": st.text(),
        "container": st.text(),
        "name": st.text(),
        "hash_code": st.integers(0, 2**64 - 1),
        "maybe_type_name": st.text(),
        "dtypes_and_shapes": st.lists(st.tuples(st.integers(0, 2**31 - 1), SHAPES), max_size=3).map(tuple),
    }
)


def cases(group):
    return pytest.mark.parametrize("case", VECTORS[group], ids=lambda case: case["name"])


def fields_of(case):
    pairs = tuple(
        (pair["dtype"], None if pair["shape"] is None else tuple(pair["shape"]))
        for pair in case["fields"]["dtypes_and_shapes"]
    )
    return case["fields"] | {"dtypes_and_shapes": pairs}


def assert_fields(handle, fields):
    assert {name: getattr(handle, name) for name in fields} == fields


@cases("vectors")
def test_bytes_that_tensorflow_writes(case):
    data, fields = bytes.fromhex(case["hex"]), fields_of(case)
    handle = hilt.ResourceHandle(**fields)
    assert handle.to_bytes() == data
    assert hilt.encode_resource_handle(handle).tobytes() == data
    assert_fields(hilt.ResourceHandle.from_bytes(data), fields)


@cases("tolerated")
def test_bytes_that_tensorflow_accepts(case):
    handle = hilt.ResourceHandle.from_bytes(bytes.fromhex(case["hex"]))
    assert_fields(handle, fields_of(case))
    assert handle == hilt.ResourceHandle(**fields_of(case))
    assert handle.to_bytes().hex() == case["canonical_hex"]


@cases("invalid")
def test_bytes_that_tensorflow_refuses(case):
    data = bytes.fromhex(case["hex"])
    with pytest.raises(InvalidArgumentError):
        hilt.ResourceHandle.from_bytes(data)
    with pytest.raises(InvalidArgumentError):
        hilt.decode_resource_handle(np.frombuffer(data, hilt.np_resource))


def test_a_resource_handle_is_an_immutable_value():
    handle = hilt.ResourceHandle(name="queue", dtypes_and_shapes=[[1, [2, -1]], [7, None]])
    assert_fields(handle, {"device": "", "container": "", "hash_code": 0, "maybe_type_name": ""})
    assert handle.dtypes_and_shapes == ((1, (2, -1)), (7, None))
    assert "queue" in repr(handle)
    assert handle != "queue"
    with pytest.raises(AttributeError):
        handle.name = "other"
    with pytest.raises(TypeError):
        hilt.ResourceHandle("positional")


def test_every_field_counts_for_equality():
    changes = [{name: "x"} for name in ("device", "container", "name", "maybe_type_name")]
    changes += [{}, {"hash_code": 1}, {"dtypes_and_shapes": [(1, ())]}, {"dtypes_and_shapes": [(1, None)]}]
    handles = [hilt.ResourceHandle(**change) for change in changes * 2]
    assert [handles.count(handle) for handle in handles] == [2] * 16
    assert len(set(handles)) == 8


@pytest.mark.parametrize("code", [-1, 2**64])
def test_a_hash_code_has_64_bits(code):
    with pytest.raises((ValueError, OverflowError)):
        hilt.ResourceHandle(hash_code=code)


def test_the_numpy_form():
    assert hilt.np_resource == np.dtype([("resource", "u1")])
    handle = hilt.ResourceHandle(name="x")
    array = hilt.encode_resource_handle(handle)
    assert (array.dtype, array.shape, array.tobytes()) == (hilt.np_resource, (3,), b"\x1a\x01x")
    assert hilt.decode_resource_handle(np.repeat(array, 2)[::2]) == handle
    with pytest.raises((TypeError, InvalidArgumentError)):
        hilt.decode_resource_handle(np.zeros(0, np.float32))


@REPEATABLE
@given(FIELDS)
def test_round_trips(fields):
    handle = hilt.ResourceHandle(**fields)
    for back in (
        hilt.ResourceHandle.from_bytes(handle.to_bytes()),
        hilt.decode_resource_handle(hilt.encode_resource_handle(handle)),
        pickle.loads(pickle.dumps(handle)),
    ):
        assert_fields(back, fields)
        assert (back, hash(back)) == (handle, hash(handle))


@REPEATABLE
@given(FIELDS, st.integers(0, 60), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_bytes_are_refused_or_round_trip(fields, start, removed, inserted):
    data = bytearray(hilt.ResourceHandle(**fields).to_bytes())
    data[start : start + removed] = inserted
    try:
        handle = hilt.ResourceHandle.from_bytes(bytes(data))
    except InvalidArgumentError:
        return
    assert hilt.ResourceHandle.from_bytes(handle.to_bytes()) == handle
