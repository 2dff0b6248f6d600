"""Arguments that are easily taken for something else."""

import numpy as np
import pytest

import hilt
from hilt.compat import v1
from hilt.errors import InvalidArgumentError

X, IMAGE = np.ones((2, 3), np.float32), np.ones((1, 2, 2, 1), np.float32)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([2**63 + 1, 1], hilt.uint64),
        ([[1], [2**64 - 1]], hilt.uint64),
        ([-1, np.uint64(2**53 + 1)], hilt.int64),
        ([np.int64([-1]), np.uint64([2**53 + 1])], hilt.int64),
    ],
)
def test_signed_and_unsigned_integers_stay_exact(given, dtype):
    tensor = hilt.constant(given)
    assert (tensor.dtype, tensor.numpy().tolist()) == (dtype, np.array(given, object).tolist())


def test_integers_that_no_dtype_holds():
    with pytest.raises(InvalidArgumentError, match="exactly"):
        hilt.constant([-1, 2**63])


@pytest.mark.parametrize(("dtype", "count"), [("int8", 128), ("uint8", 256), ("int16", 32768)])
@pytest.mark.parametrize(
    "find",
    [
        lambda x, dtype: hilt.argmax(x, output_type=dtype),
        lambda x, dtype: hilt.argmin(-x, output_type=dtype),
        lambda x, dtype: hilt.nn.top_k(x, index_type=dtype).indices[0],
    ],
)
def test_a_position_never_wraps(find, dtype, count):
    of_any_size = hilt.function(lambda x: find(x, dtype), [hilt.TensorSpec([None])])
    for call in of_any_size, lambda x: find(x, dtype):
        assert int(call(np.arange(count, dtype=np.float32))) == count - 1
        with pytest.raises(InvalidArgumentError, match="too long"):
            call(np.arange(count + 1, dtype=np.float32))


def test_a_large_unsigned_index_does_not_count_from_the_end():
    with pytest.raises(InvalidArgumentError, match="range"):
        hilt.constant([1, 2, 3])[hilt.constant(2**64 - 1, hilt.uint64)]


def test_an_array_is_one_value():
    assert (hilt.concat(X, 0).shape, hilt.stack(X[:0]).shape) == ((2, 3), (0, 3))


def test_text_and_bytes_in_one_list():
    assert hilt.constant(["a\0", b"\xff"], hilt.string).numpy().tolist() == [b"a\0", b"\xff"]


def test_no_data_format_is_the_usual_one():
    assert hilt.nn.max_pool2d(IMAGE, 2, 1, "VALID", None).shape == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hilt.nn.leaky_relu(X, None), "alpha"),
        (lambda: hilt.nn.leaky_relu(X, "0.5"), "alpha"),
        (lambda: hilt.nn.gelu(X, "none"), "approximate"),
        (lambda: hilt.reduce_sum(X, 0, "total"), "keepdims"),
        (lambda: hilt.pad(X, [[1, 1], [1, 1]], None), "mode"),
        (lambda: hilt.abs(X, name=3), "name"),
        (lambda: hilt.name_scope(3).__enter__(), "name"),
        (lambda: hilt.encode_resource_handle(X), "ResourceHandle"),
        (lambda: v1.Session(config=3), "ConfigProto"),
        (lambda: v1.Session().run([], options=3), "RunOptions"),
        (lambda: v1.saved_model.loader.load(v1.Session(), "serve", "."), "list"),
        (lambda: hilt.onnx_backend.prepare("model.onnx"), "ModelProto"),
    ],
)
def test_the_wrong_kind_of_argument(call, cause):
    with hilt.Graph().as_default(), pytest.raises((TypeError, ValueError), match=cause):
        call()
