"""What a TensorFlow file has added to a graph: its elements by name, its state and its collections."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from hilt import _native
from hilt._eager.context import Context
from hilt._graph import dtypes
from hilt._graph.building import apply_all, constant
from hilt._graph.graph import Graph, Operation
from hilt._graph.shapes import TensorShape
from hilt._graph.tensor import Tensor
from hilt._runtime.session import Session
from hilt._state.variables import Variable, read_variable_op
from hilt.errors import UnimplementedError, _invalid


class Slot(NamedTuple):
    """A variable, and where a checkpoint has its value: a tensor's name, and which part of it."""

    key: tuple[str, str]
    handle: Tensor
    holds: _native.Declared
    # A lookup table has its keys at `key`. This is the name of its values, and their dtype's number.
    table_values: tuple[str, int] | None = None


def _typed(declared: _native.Declared) -> tuple[dtypes.DType, TensorShape]:
    code, dims = declared
    return dtypes.from_code(code), TensorShape._from_native(dims)


def _parts(slot: Slot) -> list[tuple[tuple[str, str], _native.Declared]]:
    """The key of each tensor that a checkpoint has of it, and what that holds."""
    values = [((slot.table_values[0], ""), (slot.table_values[1], None))] if slot.table_values else []
    return [(slot.key, slot.holds), *values]


def _opened(slot: Slot) -> Tensor:
    handle: Tensor = slot.handle.op._kind().run([])[0]
    return handle


def _check_graph(session: Session, slots: Sequence[Slot]) -> None:
    if strangers := [slot.key[0] for slot in slots if slot.handle.graph is not session.graph]:
        raise _invalid(f"variable {strangers[0]!r} is from another graph than the session's")


def restore(session: Session, prefix: str | os.PathLike[str], slots: Sequence[Slot]) -> None:
    """Gives all the variables and tables their values in a checkpoint, or none."""
    parts = [part for slot in slots for part in _parts(slot)]
    values = _native.read_checkpoint(prefix, [key for key, _ in parts])
    _check_graph(session, slots)
    for (key, holds), (_, saved) in zip(parts, values, strict=True):
        (dtype, shape), (saved_dtype, saved_shape) = _typed(holds), _typed(saved)
        if dtype is not saved_dtype or not shape.is_compatible_with(saved_shape):
            raise _invalid(
                f"{key[0]!r} is {saved_dtype.name} of shape {saved_shape} in {os.fspath(prefix)!r}, "
                f"but the variable is {dtype.name} of shape {shape}"
            )
    assignments = {key: assign for (key, _), (assign, _) in zip(parts, values, strict=True)}
    with Context.from_session(session):
        if tables := [slot for slot in slots if slot.table_values]:
            read = _native.Checkpoint(prefix).read
            for slot in tables:
                entries = [constant(read(key[0]), _typed(holds)[0]) for key, holds in _parts(slot)]
                apply_all("LookupTableImportV2", [_opened(slot), *entries])
        for slot in slots:
            if not slot.table_values:
                assignments[slot.key].run([_opened(slot)])


def _current(slot: Slot) -> Sequence[Tensor]:
    if not slot.table_values:
        return [read_variable_op(_opened(slot), _typed(slot.holds)[0])]
    types = tuple(holds for _, holds in _parts(slot))
    return apply_all("LookupTableExportV2", [_opened(slot)], types=types).outputs


def save(session: Session, prefix: str, slots: Sequence[Slot], meta: bytes | None) -> None:
    """Writes the values of the variables and tables as a checkpoint, with any `.meta` file."""
    _check_graph(session, slots)
    with Context.from_session(session):
        values = [value for slot in slots for value in _current(slot)]
        _native.write_checkpoint(prefix, [key for slot in slots for key, _ in _parts(slot)], values, meta)


def table_slots(graph: Graph, native: _native.Imported, prefix: str = "") -> list[Slot]:
    """The tables that a file's checkpoints have, with `prefix` before their names there."""
    return [
        Slot((prefix + keys, ""), graph._tensor(handle), (key_code, None), (prefix + values, value_code))
        for handle, ((keys, key_code), (values, value_code)) in native.tables()
    ]


class Imported:
    """Making one adds the file's collections to the graph's."""

    def __init__(self, graph: Graph, native: _native.Imported) -> None:
        self.graph, self.native = graph, native
        variables = native.variables()
        self.slots = [Slot(key, graph._tensor(handle), holds) for handle, _, holds, key in variables if key]
        self.slots += table_slots(graph, native)
        self._described = {node: (handle, holds, key) for handle, node, holds, key in variables}
        self._variables: dict[str, Variable] = {}
        collections = native.collections()
        self._trainable = {name for name, _ in collections.pop("trainable_variables", [])}
        for name, members in collections.items():
            for member in map(self._member, members):
                if member is not None:
                    graph.add_to_collection(name, member)

    def element(self, name: str) -> Tensor | Operation | None:
        """The tensor or op that has this name in the file; `None` if there is none outside a loop."""
        base, colon, index = name.rpartition(":")
        node = self.native.node(base if colon else name)
        if node is None or not colon:
            return None if node is None else self.graph._operation(node)
        try:
            return self.graph.get_tensor_by_name(f"{self.graph._operation(node).name}:{index}")
        except (KeyError, UnimplementedError):
            return None

    def start_up(self, session: Session) -> None:
        """Runs a SavedModel's main op, or as much of it as Hilt supports."""
        session.run([self.graph._operation(node) for node in self.native.startup()])

    def _member(self, member: object) -> object:
        if isinstance(member, tuple):
            return self._variable(*member)
        return self.element(member) if isinstance(member, str) else member

    def _variable(self, name: str, initializer_name: str) -> Variable | None:
        tensor, initializer = self.element(name), self.element(initializer_name.partition(":")[0])
        described = isinstance(tensor, Tensor) and self._described.get(tensor.op._number)
        if (
            name not in self._variables
            and isinstance(tensor, Tensor)
            and described
            and isinstance(initializer, Operation)
        ):
            handle, holds, key = described
            variable = Variable._around(self.graph._tensor(handle), tensor, _typed(holds), initializer)
            variable._trainable, variable._part = name in self._trainable, key if key and key[1] else None
            self._variables[name] = variable
        return self._variables.get(name)
