"""Ops that make, read and delete a session's handles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

from hilt import _native
from hilt._graph import defaults, dtypes
from hilt._graph.building import TensorLike, add_node, apply, convert_to_tensor, op
from hilt._graph.dtypes import DTypeLike, as_dtype
from hilt._graph.graph import Operation
from hilt._graph.tensor import Tensor
from hilt._ops.creation import placeholder
from hilt._runtime.handles import ResourceHandle

HandleLike: TypeAlias = "_native.TensorHandle | ResourceHandle | str | bytes"


@op
def store(op_type: str, data: TensorLike, name: str | None) -> Tensor:
    value = convert_to_tensor(data)
    with value.graph.device(value.device):
        return apply(op_type, [value], name)


def get_session_handle(data: TensorLike, name: str | None = None) -> Tensor:
    """Returns a scalar `resource` that, when fetched, is a `TensorHandle` to the value of `data`."""
    return store("GetSessionHandleV2", data, name)


def _device_of(handle: HandleLike) -> str:
    if isinstance(handle, _native.TensorHandle):
        return handle.device
    text = handle.name if isinstance(handle, ResourceHandle) else handle
    return _native.handle_device(text.decode(errors="replace") if isinstance(text, bytes) else text)


@contextlib.contextmanager
def _reusable(device: str) -> Iterator[None]:
    """Builds ops that later callers will be given too, so they inherit no control input or branch."""
    graph = defaults.graph()
    with graph.device(device), graph.control_dependencies(None), graph._scope.setting("branch", None):
        yield


def get_session_tensor(
    handle: HandleLike, dtype: DTypeLike, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns a placeholder, and the tensor behind whichever handle or handle string is fed to it.

    The tensor is on the device of `handle`; one that is fed from elsewhere is moved there. A graph has one such
    pair for each device, dtype and `name`: give a `name` to read two handles in one run.
    """
    made, key = defaults.graph()._handle_ops, (_device_of(handle), as_dtype(dtype), name)
    if key not in made:
        with _reusable(key[0]):
            holder = placeholder(dtypes.resource, [])
            made[key] = holder, apply("GetSessionTensor", [holder], name, dtype=key[1])
    holder, tensor = made[key]
    return holder, tensor


def delete_session_tensor(handle: HandleLike, name: str | None = None) -> tuple[Tensor, Operation]:
    """Returns a placeholder, and an op that frees the tensor of whichever handle is fed to it."""
    made, key = defaults.graph()._handle_ops, (_device_of(handle), None, name)
    if key not in made:
        with _reusable(key[0]):
            holder = placeholder(dtypes.resource, [])
            made[key] = holder, add_node("DeleteSessionTensor", [holder], name)
    holder, deleter = made[key]
    return holder, deleter
