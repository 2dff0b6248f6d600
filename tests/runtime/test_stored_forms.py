"""What users have stored keeps opening. The fixtures are never regenerated."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import hilt
from hilt.errors import DataLossError, InvalidArgumentError, UnimplementedError

FIXTURES = Path(__file__).parents[1] / "fixtures"
STATES = {
    "weights": np.array([[1.5, -2], [0, 3]], np.float32),
    "count": np.array(2**40),
    "words": np.array([b"a\0", b""], object),
    "flags": np.zeros((0, 2), bool),
}


def stored_snapshot():
    return pickle.loads((FIXTURES / "snapshot_v1.pickle").read_bytes())


def test_a_snapshot_of_format_1(sess):
    inputs = {hilt.placeholder(value.dtype, name=name): value.ravel()[:0] for name, value in STATES.items()}
    stream = sess.stream([], state={x: x for x in inputs}, initial=inputs)
    stream.restore(stored_snapshot())
    for name, expected in STATES.items():
        np.testing.assert_array_equal(stream.state[f"{name}:0"].numpy(), expected, strict=True)


def test_every_truncation_of_a_snapshot_is_refused():
    (whole,) = stored_snapshot().__reduce__()[1]
    for length in range(len(whole)):
        with pytest.raises(InvalidArgumentError, match="damaged snapshot"):
            hilt.Snapshot(whole[:length])


def test_a_snapshot_of_a_later_format_is_refused():
    (whole,) = stored_snapshot().__reduce__()[1]
    with pytest.raises(UnimplementedError, match="format 2"):
        hilt.Snapshot(whole[:-1] + b"\2")


def test_a_dump_of_format_1():
    loaded = hilt.debug.load_dump(FIXTURES / "dump_v1.safetensors")
    assert (list(loaded), loaded["queue:0"]) == ([f"{name}:0" for name in [*STATES, "queue"]], None)
    for name, expected in STATES.items():
        np.testing.assert_array_equal(loaded[f"{name}:0"], expected, strict=True)


def test_a_pickled_resource_handle():
    handle = pickle.loads((FIXTURES / "resource_handle_v1.pickle").read_bytes())
    assert handle == hilt.ResourceHandle(name="v", hash_code=7, dtypes_and_shapes=[(1, (2, -1))])


def test_pickled_tensors_and_specs():
    stored = (FIXTURES / "values_v1.pickle").read_bytes()
    tensor, shape, spec = pickle.loads(stored)
    assert (tensor.dtype, tensor.numpy().tolist(), shape.as_list()) == (hilt.int16, [1, -2], [None, 3])
    assert spec == hilt.TensorSpec([2], hilt.bool, "mask")
    assert b"hilt._" not in pickle.dumps([tensor, shape, spec])


@pytest.mark.parametrize(("name", "is_private"), [("records_v1.pickle", True), ("records_v2.pickle", False)])
def test_pickles_that_name_private_modules_and_public_ones(name, is_private):
    stored = (FIXTURES / name).read_bytes()
    tensor, *records = loaded = pickle.loads(stored)
    np.testing.assert_array_equal(tensor.numpy(), np.int16([1, -2]), strict=True)
    assert records == [
        hilt.ResourceHandle(name="v"),
        hilt.HandleInfo("y;1;cpu", "y", hilt.int16, (2,), "cpu", 4),
        hilt.DeviceInfo("cpu", "CPU"),
    ]
    assert (b"hilt._" in stored, b"hilt._" in pickle.dumps(loaded)) == (is_private, False)


def test_a_variable_file_and_its_checksums(tmp_path):
    path = FIXTURES / "variables_v1.safetensors"
    variables = {name: hilt.Variable(np.ones_like(STATES[name])) for name in ["weights", "count", "flags"]}
    hilt.load_variables(path, variables)
    for name, variable in variables.items():
        np.testing.assert_array_equal(variable.numpy(), STATES[name], strict=True)
    (tmp_path / "damaged").write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(DataLossError, match="checksum"):
        hilt.load_variables(tmp_path / "damaged", variables)
