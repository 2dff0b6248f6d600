"""Graphs from files."""

from __future__ import annotations

import os

from hilt import _native
from hilt._graph.graph import Graph
from hilt.errors import _invalid


def load(path_or_bytes: str | os.PathLike[str] | bytes, *, signature: str | None = None) -> Graph:
    """Returns the graph of an ONNX model, with its `inputs` and `outputs`. Every tensor keeps its name.

    An op that Hilt lacks is an error only for a run that needs it; see `Graph.unsupported_ops`. Large weights
    are read from the file when they are first needed, so do not overwrite it while the graph is in use.
    """
    if signature is not None:
        raise _invalid(f"an ONNX model has no signatures, so none named {signature!r}")
    source = bytes(path_or_bytes) if isinstance(path_or_bytes, bytearray | memoryview) else path_or_bytes
    loaded, inputs, outputs = _native.GraphBase._load(source)
    graph = Graph._around(loaded)
    graph._source = source if isinstance(source, bytes) else os.path.abspath(source)
    graph.inputs = {tensor.name: tensor for tensor in map(graph._tensor, inputs)}
    graph.outputs = {tensor.name: tensor for tensor in map(graph._tensor, outputs)}
    return graph
