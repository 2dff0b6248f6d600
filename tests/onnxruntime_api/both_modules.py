"""Making the same calls to onnxruntime and to `hilt.onnxruntime`."""

import warnings

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import hilt.onnxruntime

assert onnxruntime is not hilt.onnxruntime
onnxruntime.set_default_logger_severity(4)
X = np.arange(6, dtype=np.float32).reshape(3, 2)


def model(text, header=""):
    opsets = '["": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "mine": 1]'
    return parser.parse_model(
        f"<ir_version: 10, opset_import: {opsets}{header}> g {text}"
    ).SerializeToString()


AFFINE = model(
    """(float[N, 2] x, float[2] bias) => (float[N, 2] y, float total) <float[2] bias = {1, 2}> {
        y = Add(x, bias)
        inner = Relu(y)
        total = ReduceSum<keepdims = 0>(inner)
    }"""
)


def plain(value):
    """`value` with all that a program can see of it, in a form that `==` compares."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype.name, value.shape, value.flags.writeable, plain(value.tolist())
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value).__name__ == "NodeArg":
        return value.name, value.type, value.shape, str(value)
    if type(value).__name__ == "OrtValue":
        about = value.data_type(), value.element_type(), value.is_tensor_sequence()
        return about, value.is_tensor() and (
            value.device_name(),
            value.shape(),
            value.tensor_size_in_bytes(),
            plain(value.numpy()),
        )
    return type(value), pytest.approx(value, rel=1e-6) if isinstance(value, float) else value


def same(scenario):
    """Checks that `scenario(ort)` gives the same with both modules, and the same classes of warnings."""
    outcomes = []
    for ort in onnxruntime, hilt.onnxruntime:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append((plain(scenario(ort)), [warning.category for warning in caught]))
    theirs, ours = outcomes
    assert ours == theirs


def both_raise(name, scenario):
    """Checks that `scenario(ort)` raises the class `name` with both modules. Returns Hilt's message."""
    for ort in onnxruntime, hilt.onnxruntime:
        wanted = getattr(ort.capi.onnxruntime_pybind11_state, name) if isinstance(name, str) else name
        with pytest.raises(wanted) as raised:
            scenario(ort)
        assert type(raised.value) is wanted
    return str(raised.value)
