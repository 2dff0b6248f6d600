"""Adding a file's nodes to the default graph."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import hilt
from hilt import _native
from hilt._graph.building import refuse
from hilt._models.tensorflow import Imported
from hilt.compat.v1._session import get_default_graph
from hilt.errors import _invalid, _mistyped


class NodeDef:
    """One node, as its file has it. Only its `device`, which is never used, can be set."""

    __slots__ = ("_input", "_name", "_op", "device")

    def __init__(self, name: str, op: str, inputs: list[str], device: str) -> None:
        self._name, self._op, self._input, self.device = name, op, tuple(inputs), device

    name = property(lambda self: self._name)
    op = property(lambda self: self._op)
    input = property(lambda self: self._input)

    def __repr__(self) -> str:
        return f"<NodeDef {self.name!r} op={self.op!r} input={list(self.input)}>"


class GraphDef:
    """A graph's bytes. Its nodes can be listed, but not changed."""

    def __init__(self) -> None:
        self._bytes = b""
        self._nodes: tuple[NodeDef, ...] = ()

    @classmethod
    def FromString(cls, serialized: bytes) -> Self:
        """Returns the graph in these bytes."""
        graph_def = cls()
        graph_def.ParseFromString(serialized)
        return graph_def

    def ParseFromString(self, serialized: bytes) -> int:
        """Makes this the graph in these bytes, and returns their number."""
        if isinstance(serialized, str):
            raise _mistyped("expected bytes, but got text: open the file with mode 'rb'")
        data = bytes(memoryview(serialized))
        self._nodes, self._bytes = tuple(NodeDef(*node) for node in _native.list_nodes(data)), data
        return len(data)

    def SerializeToString(self) -> bytes:
        """Returns its bytes."""
        return self._bytes

    @property
    def node(self) -> tuple[NodeDef, ...]:
        """Its nodes, in the file's order."""
        return self._nodes


def add_file(
    graph: hilt.Graph,
    source: bytes | str | os.PathLike[str],
    scope: str | None,
    input_map: Mapping[str, Any] | None,
    tags: Iterable[str] | None = None,
) -> tuple[Imported, Any]:
    """Adds a `GraphDef`'s bytes, a `.meta` file, or with `tags` a SavedModel. Returns its checkpoint."""
    if isinstance(tags, str):
        raise TypeError(f"tags must be a list, such as {[tags]}")
    with graph.as_default():
        given = [(name, hilt.convert_to_tensor(value)) for name, value in (input_map or {}).items()]
    if controls := [name for name, _ in given if name.startswith("^")]:
        raise _invalid(f"input_map takes tensors, not control inputs such as {controls[0]!r}")
    with graph.name_scope(scope):
        native, checkpoint = _native.import_graph(
            graph, source, None if tags is None else list(tags), graph._site(""), given
        )
    imported = Imported(graph, native)
    for name, tensor in given:
        mapped = imported.element(name if ":" in name else f"{name}:0")
        if (
            isinstance(mapped, hilt.Tensor)
            and mapped.op.type == "Placeholder"
            and mapped.dtype is not tensor.dtype
        ):
            raise _invalid(f"input_map gives {tensor!r} for {name!r}, which is {mapped.dtype.name}")
    return imported, checkpoint


def import_graph_def(
    graph_def: Any,
    input_map: Mapping[str, Any] | None = None,
    return_elements: Sequence[str] | None = None,
    name: str | None = None,
    op_dict: None = None,
    producer_op_list: None = None,
) -> list[Any] | None:
    """Adds a graph's nodes to the default graph, with `name/` before their names; by default `import/`.

    They read the tensors of `input_map` in place of those that it names. Returns the tensors and ops that
    `return_elements` names.
    """
    refuse(op_dict=op_dict, producer_op_list=producer_op_list)
    if not hasattr(graph_def, "SerializeToString"):
        raise _mistyped(f"expected a GraphDef, but got {type(graph_def).__name__}")
    graph, scope = get_default_graph(), "import" if name is None else name
    with graph.as_default():
        given = {key: hilt.convert_to_tensor(value) for key, value in (input_map or {}).items()}
    imported, _ = add_file(graph, graph_def.SerializeToString(), scope, given)
    if return_elements is None:
        return None
    replaced = {key if ":" in key else f"{key}:0": value for key, value in given.items()}
    found = [replaced.get(wanted, imported.element(wanted)) for wanted in return_elements]
    for wanted, element in zip(return_elements, found, strict=True):
        if element is None:
            raise _invalid(f"return_elements names {wanted!r}, which is not in the graph or is inside a loop")
    return found
