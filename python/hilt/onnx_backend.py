"""Hilt behind the `onnx.backend` interface. It needs the `onnx` package.

A device is one of Hilt's, in any letter case. A sequence is a list of arrays, and an absent optional `None`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import hilt
from hilt.errors import UnavailableError, UnimplementedError, _invalid, _unsupported

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _fed(value: Any, declared: onnx.TypeProto) -> Any:
    if declared.HasField("optional_type"):
        return [] if value is None else [_fed(value, declared.optional_type.elem_type)]
    return list(map(np.asarray, value)) if declared.HasField("sequence_type") else value


def _fetched(value: Any, declared: onnx.TypeProto) -> Any:
    if declared.HasField("optional_type"):
        return _fetched(value[0], declared.optional_type.elem_type) if value else None
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return [_fetched(item, declared.sequence_type.elem_type) for item in value]
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
    if len(values) != len(names):
        raise _invalid(f"expected {len(names)} inputs, but got {len(values)}")
    return dict(zip(names, values, strict=True))


def _load(model: onnx.ModelProto, options: Mapping[str, Any]) -> hilt.Graph:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected an onnx.ModelProto, but got {type(model).__name__}; see hilt.load")
    # The suite's runner passes its own tolerances on.
    if unknown := options.keys() - {"rtol", "atol"}:
        raise _unsupported(f"the argument {min(unknown)!r}")
    return hilt.load(model.SerializeToString())


class BackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: onnx.ModelProto, graph: hilt.Graph, device: str) -> None:
        self._session = hilt.Session(graph, device=device)
        self._inputs = {info.name: info.type for info in model.graph.input}
        self._outputs = [(info.name, info.type) for info in model.graph.output]
        if missing := self._session.graph.unsupported_ops():
            raise UnimplementedError(
                None, None, f"the model needs what Hilt does not support: {'; '.join(missing)}"
            )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Returns the outputs, by position or by name, given the inputs in order or by name."""
        if kwargs:
            raise _unsupported(f"the argument {next(iter(kwargs))!r}")
        inputs = _by_name(inputs, list(self._session.graph.inputs))
        feeds = {
            name: _fed(value, self._inputs.get(name, onnx.TypeProto())) for name, value in inputs.items()
        }
        names = [name for name, _ in self._outputs]
        results = map(_fetched, self._session.run(names, feeds), (declared for _, declared in self._outputs))
        return base.namedtupledict("Outputs", names)(*results)


class Backend(base.Backend):
    """Its methods are also this module's functions."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Returns whether this machine has `device`."""
        try:
            hilt.Session(hilt.Graph(), device=device).close()
        except (UnavailableError, ValueError):
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Returns whether Hilt has every op of `model`, and this machine has `device`."""
        return not _load(model, kwargs).unsupported_ops() and cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Loads `model`, or raises `UnimplementedError` with all the ops that Hilt lacks."""
        return BackendRep(model, _load(model, kwargs), device)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on arrays, as `opset_version` defines it; by default, the newest."""
        names, helper = list(filter(None, node.input)), onnx.helper
        given = _by_name(inputs, names)
        feeds = {name: np.asarray(given[name]) for name in names}
        types = {
            name: array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
            for name, array in feeds.items()
        }
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(types[name]), value.shape)
            for name, value in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        is_ml = node.domain == onnx.defs.ONNX_ML_DOMAIN
        newest = onnx.defs.onnx_ml_opset_version() if is_ml else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        model = helper.make_model(helper.make_graph([node], "node", infos, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
