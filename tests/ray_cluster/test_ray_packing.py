"""Values that travel stacked arrive as they would have one by one."""

import pickle

import numpy as np
import pytest

import hilt
import local_ray  # noqa: F401
from hilt.ray._packing import pack, unpack
from hilt.ray._wire import dumps

DTYPES = [bool, np.uint8, np.int64, np.float16, np.float32, ">f4", hilt.bfloat16.as_numpy_dtype, "S3", object]
SHAPES = [(), (0,), (2, 0), (1,), (2, 3), (3, 2), (100, 100)]


def any_value(random):
    shape, dtype = SHAPES[random.integers(len(SHAPES))], DTYPES[random.integers(len(DTYPES))]
    array = random.integers(0, 100, shape).astype(dtype)
    forms = [array, array.T, np.flip(array), array[()], array.tolist(), np.ma.array(array), None]
    return forms[random.integers(len(forms))]


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_values_arrives_in_order(seed, copy):
    random = np.random.default_rng(seed)
    values = [any_value(random) for _ in range(600)]
    arrived = unpack(pickle.loads(dumps(pack(values))), copy=copy)
    for found, value in zip(arrived, values, strict=True):
        assert type(found) is type(value)
        if type(value) is np.ndarray:
            assert (found.dtype.name, found.shape) == (value.dtype.name, value.shape)
        np.testing.assert_array_equal(found, value)


def test_each_dtype_and_shape_has_one_stack():
    values = [np.full(shape, index, np.float32) for index, shape in enumerate([2, 3, 2, 4, 3, 2])]
    packed = pack([*values, np.int8(6), np.int8(7), 8])
    assert [stack.places for stack in packed.stacks] == [[0, 2, 5], [1, 4], [6, 7]]
    assert [stack.rows.shape for stack in packed.stacks] == [(3, 2), (2, 3), (2,)]
    assert [place for place, value in enumerate(packed.loose) if value is not None] == [3, 8]


@pytest.mark.parametrize("size", [1_000, 100_000])
def test_an_array_that_every_stream_is_fed_travels_once(size):
    shared = np.ones(size, np.float32)
    assert len(dumps(pack([shared] * 100))) < 1.2 * shared.nbytes
