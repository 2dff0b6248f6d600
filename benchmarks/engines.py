"""Open each engine. Imports are inside the functions, so that a process holds only the engine it measures."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from race import Array

# One function serves both, as Hilt runs TensorFlow 1 code unchanged.
HILT_V1, TENSORFLOW_V1 = "hilt.compat.v1", "tensorflow.compat.v1"
OPSET = 17


def v1(module: str) -> Any:
    """Import a TensorFlow 1 API, in graph mode."""
    tf = importlib.import_module(module)
    tf.disable_eager_execution()
    return tf


def onnxruntime(model: bytes | Path, threads: int = 0) -> Any:
    """Open an onnxruntime session; 0 threads means its default."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bind(session: Any, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Any:
    """Tie an onnxruntime session's inputs and outputs to arrays, which must outlive the binding."""
    import onnxruntime as ort

    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
    return binding


def openvino(model: Path, shapes: Mapping[str, Sequence[int]]) -> Any:
    """Compile a model for fixed shapes and return an OpenVINO inference request."""
    # Importing OpenVINO's model converter, which is optional, would send usage statistics.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino as ov

    core = ov.Core()
    network = core.read_model(model)
    network.reshape({name: list(shape) for name, shape in shapes.items()})
    # On some CPUs the default precision is bfloat16.
    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    return core.compile_model(network, "CPU", config).create_infer_request()


def jax() -> Any:
    """Import JAX with synchronous dispatch, which is faster on large arrays than its default."""
    module = importlib.import_module("jax")
    module.config.update("jax_cpu_enable_async_dispatch", False)
    return module


def onnx_model(
    nodes: str, inputs: Mapping[str, Sequence[int | str]], weights: Mapping[str, Array] | None = None
) -> bytes:
    """Serialise float32 `nodes`, written in ONNX's text syntax. The output `y` is like the first input."""
    from onnx import helper, numpy_helper, parser

    types = {name: f"float[{','.join(map(str, shape))}]" for name, shape in inputs.items()}
    signature = ", ".join(f"{kind} {name}" for name, kind in types.items())
    graph = parser.parse_graph(f"model ({signature}) => ({next(iter(types.values()))} y) {{ {nodes} }}")
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return bytes(model.SerializeToString())
