"""Variables, queues and session handles."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from hilt._export.spelling import Use, table
from hilt._export.writer import Value
from hilt._graph import dtypes
from hilt._graph.dtypes import DType
from hilt._graph.shapes import TensorShape
from hilt.errors import _unsupported

if TYPE_CHECKING:
    from hilt._graph.graph import Operation

# Each update, and its op for a reference variable.
UPDATES = {
    "AssignVariableOp": "Assign",
    "AssignAddVariableOp": "AssignAdd",
    "AssignSubVariableOp": "AssignSub",
}


class Uses(NamedTuple):
    """The numbers of some of the ops that take a variable's handle."""

    # For a reference variable, the op that has its name. TensorFlow has only that one.
    reference: int | None
    # The first assignment, if that was made with the variable.
    initializer: int | None
    # The others that may change it.
    updates: list[int]


def uses_of(handle: Operation) -> Uses:
    """Of a `VarHandleOp`. They are looked for once, until the graph grows."""
    count, known = handle.graph._node_count(), handle.graph._handle_uses
    if handle._number not in known or known[handle._number][0] != count:
        users, own = handle.outputs[0].consumers(), f"{handle.name}/"
        named = (op for op in users if op.type in ("Variable", "VariableV2") and not op.name.startswith(own))
        reference = next(named, None) if re.search(r"/handle[_\d]*$", handle.name) else None
        first = users[0]._number if users and not handle._is_from_file else None
        updates = [op._number for op in users if op.type in (*UPDATES, "While") and op._number != first]
        known[handle._number] = count, Uses(reference._number if reference else None, first, updates)
    uses: Uses = known[handle._number][1]
    return uses


def is_initializer(op: Operation) -> bool:
    """Whether `op` is the first assignment of a variable, which was made with it."""
    handle = op.inputs[0].op
    return handle.type == "VarHandleOp" and uses_of(handle).initializer == op._number


def _copy(use: Use, value: Value) -> None:
    # TensorFlow has no gradient for the one op that surely copies, but a node can name another op's.
    use.add("Snapshot", [value], _gradient_op_type="Identity")


def _types(attrs: dict[str, Any]) -> tuple[list[DType], list[TensorShape]]:
    declared = attrs["types"]
    shapes = [TensorShape._from_native(sizes) for _, sizes in declared]
    return [dtypes.from_code(code) for code, _ in declared], shapes


def _names(attrs: dict[str, Any]) -> dict[str, Any]:
    if "shared_name" not in attrs:
        raise _unsupported("a resource that each call of a function makes anew")
    return {"container": attrs["container"], "shared_name": attrs["shared_name"]}


def _variable(use: Use, op: str, attrs: dict[str, Any]) -> None:
    (dtype,), (shape,) = _types(attrs)
    names = _names(attrs)
    # Without a name of its own, it follows its node's into a scope.
    if op == "VariableV2" and names["shared_name"] == use.op.name:
        names["shared_name"] = ""
    use.add(op, dtype=dtype, shape=shape, **names)


def _read(use: Use) -> None:
    (handle,), source = use.inputs, use.op.inputs[0].op
    if not handle.is_reference:
        use.add("ReadVariableOp", [handle], dtype=use.dtypes[0])
    elif use.type == "VariableV2":
        _variable(use, "VariableV2", source._attrs())
    elif handle.is_updated:
        _copy(use, handle)
    else:
        use.add("Identity", [handle])


def _update(use: Use) -> None:
    """Hilt's updates give the new value, which no later one changes."""
    handle, value = use.inputs
    if handle.is_reference:
        checks = handle.shape.is_fully_defined() if use.type == "AssignVariableOp" else None
        updated = use.add(UPDATES[use.type], [handle, value], use_locking=True, validate_shape=checks)
        if not is_initializer(use.op):
            _copy(use, updated)
    else:
        updated = use.add(use.type, [handle, value])
        if not is_initializer(use.op) or use.op.outputs[0].consumers():
            use.add("ReadVariableOp", [handle], [updated], dtype=value.dtype)


def _queue(use: Use) -> None:
    components, shapes = _types(use.attrs)
    known = shapes if all(shape.is_fully_defined() for shape in shapes) else []
    capacity = use.attrs["capacity"]
    capacity = capacity if 0 <= capacity < 2**31 else -1
    use.add("FIFOQueueV2", component_types=components, shapes=known, capacity=capacity, **_names(use.attrs))


def _dequeue(use: Use) -> None:
    use.add(use.type, [use.inputs[0], *map(use.scalar, use.inputs[1:])], component_types=use.dtypes)


def _store(use: Use) -> None:
    if use.inputs[0].is_reference != use.flag("of_variable"):
        raise _unsupported("a session handle to a variable's handle")
    use.add(use.type, use.inputs)


SPELLINGS = table(
    {
        "VarHandleOp": lambda use: _variable(use, "VarHandleOp", use.attrs),
        "VariableV2 ReadVariableOp ReadVariableRef": _read,
        " ".join(UPDATES): _update,
        "VarIsInitializedOp": lambda use: use.add(
            "IsVariableInitialized" if use.inputs[0].is_reference else use.type, use.inputs
        ),
        "FIFOQueueV2": _queue,
        "QueueEnqueueV2 QueueEnqueueManyV2": lambda use: use.add(
            use.type, use.inputs, Tcomponents=[x.dtype for x in use.inputs[1:]]
        ),
        "QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2": _dequeue,
        "QueueSizeV2 QueueIsClosedV2 DeleteSessionTensor": lambda use: use.add(use.type, use.inputs),
        "QueueCloseV2": lambda use: use.add(
            use.type, use.inputs, cancel_pending_enqueues=use.flag("cancel_pending_enqueues")
        ),
        "GetSessionHandle GetSessionHandleV2": _store,
        "GetSessionTensor": lambda use: use.add(use.type, use.inputs, dtype=use.dtypes[0]),
    }
)
