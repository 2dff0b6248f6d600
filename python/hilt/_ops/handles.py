"""Ops that make, read and delete a session's handles."""

from __future__ import annotations

from typing import Any, TypeAlias

from hilt import _native
from hilt._graph import dtypes
from hilt._graph.building import TensorLike, apply, apply_all, convert_to_tensor, native_types, op
from hilt._graph.dtypes import DTypeLike, as_dtype
from hilt._graph.graph import device
from hilt._graph.shapes import TensorShape
from hilt._graph.tensor import GraphTensor, Tensor
from hilt._ops.creation import placeholder
from hilt._runtime.handles import ResourceHandle

HandleLike: TypeAlias = "_native.TensorHandle | ResourceHandle | str | bytes"


@op
def store(op_type: str, data: TensorLike, name: str | None) -> Tensor:
    value = convert_to_tensor(data)
    with device(value.device):
        if isinstance(value, GraphTensor) and value.op.type == "ReadVariableRef":
            with value.graph.control_dependencies([value]):
                return apply(op_type, value.op.inputs, name, of_variable=True)
        return apply(op_type, [value], name)


def get_session_handle(data: TensorLike, name: str | None = None) -> Tensor:
    """Returns a scalar `resource` that, when fetched, is a `TensorHandle` to the value of `data`."""
    return store("GetSessionHandleV2", data, name)


def _device_of(handle: HandleLike) -> str:
    if isinstance(handle, _native.TensorHandle):
        return handle.device
    text = handle.name if isinstance(handle, ResourceHandle) else handle
    return _native.handle_device(text.decode(errors="replace") if isinstance(text, bytes) else text)


def get_session_tensor(
    handle: HandleLike, dtype: DTypeLike, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns a new placeholder, and the tensor behind whichever handle or handle string is fed to it.

    The tensor is on the device of `handle`; one that is fed from elsewhere is moved there.
    """
    with device(_device_of(handle)):
        holder = placeholder(dtypes.resource, [])
        types = native_types([(as_dtype(dtype), TensorShape(None))])
        return holder, apply("GetSessionTensor", [holder], name, types=types)


def delete_session_tensor(handle: HandleLike, name: str | None = None) -> tuple[Tensor, Any]:
    """Returns a new placeholder, and an op that frees the tensor of whichever handle is fed to it."""
    with device(_device_of(handle)):
        holder = placeholder(dtypes.resource, [])
        return holder, apply_all("DeleteSessionTensor", [holder], name).node
