"""`hilt.onnxruntime` on GPUs."""

import gc

import numpy as np
import pytest
from onnx import parser

import hilt.onnxruntime as ort

X = np.arange(6, dtype=np.float32).reshape(3, 2)
DOUBLE = parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[N, 2] x) => (float[N, 2] y) {y = Add(x, x)}'
).SerializeToString()


def names(device):
    return ("CUDAExecutionProvider", "cuda") if "cuda" in device else ("WebGpuExecutionProvider", "webgpu")


def test_the_first_provider_does_the_work(device):
    (provider, kind), cpu = names(device), "CPUExecutionProvider"
    for providers, is_on_gpu in ([provider], True), ([provider, cpu], True), ([cpu, provider], False):
        sess = ort.InferenceSession(DOUBLE, providers=providers)
        assert sess.get_providers() == list(dict.fromkeys([*providers, cpu]))
        np.testing.assert_array_equal(sess.run(None, {"x": X})[0], 2 * X)
        assert ("cpu" not in sess.hilt_session.put(1).device.lower()) == is_on_gpu
    assert ort.OrtValue.ortvalue_from_numpy(X, kind).device_name() == kind


def test_a_value_stays_on_the_gpu_between_sessions(device):
    provider, kind = names(device)
    value = ort.OrtValue.ortvalue_from_numpy(X, kind)
    for _ in range(3):
        sess = ort.InferenceSession(DOUBLE, providers=[provider])
        binding = sess.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", kind)
        sess.run_with_iobinding(binding)
        (value,), stats = binding.get_outputs(), sess.hilt_session.stats()
        assert (stats.bytes_to_device, stats.bytes_to_host, stats.bytes_between_devices) == (0, 0, 0)
        del sess, binding
        gc.collect()
    assert (value.device_name(), value.shape(), value.data_type()) == (kind, [3, 2], "tensor(float)")
    np.testing.assert_array_equal(value.numpy(), 8 * X)
    np.testing.assert_array_equal(ort.InferenceSession(DOUBLE).run(None, {"x": value})[0], 16 * X)


def test_a_value_on_the_gpu_is_written_in_place(device):
    provider, kind = names(device)
    x, y = (ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, kind) for _ in range(2))
    sess = ort.InferenceSession(DOUBLE, providers=[provider])
    binding = sess.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for array in X, -X:
        x.update_inplace(array)
        sess.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), 2 * array)
    with pytest.raises(RuntimeError, match="no fixed address"):
        y.data_ptr()
    with pytest.raises(RuntimeError, match="addresses on a GPU"):
        binding.bind_input("x", kind, 0, np.float32, [3, 2], 4096)
