"""Values that stay where they are between runs, and between sessions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from hilt import _native
from hilt._graph import dtypes
from hilt._graph.graph import Graph
from hilt._graph.values import Array
from hilt._native import TensorHandle
from hilt._runtime.session import Session
from hilt.onnxruntime import _providers, _types

CPU = "cpu:0"
_KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "webgpu": "wgpu"}
_DLPACK_CUDA = 2


@functools.cache
def _store() -> Session:
    """Holds the values on GPUs, which may outlive the sessions that computed them."""
    return Session(Graph())


def device_for(device_type: str, device_id: int) -> str:
    """Returns Hilt's name of a device, or raises `RuntimeError` if there is none such."""
    kind = _KINDS.get(device_type.lower())
    if kind == "cpu":
        return CPU
    if kind is None or not _providers.is_present(f"{kind}:{device_id}"):
        raise RuntimeError(f"the device {device_type!r} number {device_id} is not available")
    return f"{kind}:{device_id}"


class OrtValue:
    """A tensor, a sequence, a map, or nothing. Any session takes it without a copy.

    On the CPU it shares an array's memory, and on a GPU it is a `hilt.TensorHandle`. Make one with
    `ortvalue_from_numpy`, or get one from a run.
    """

    def __init__(self, value: Any, kind: str = "", device: str = CPU) -> None:
        self._kind, self._device = kind, device
        self._value = value if device == CPU or value is None else _store().put(value, device)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Returns a value over a contiguous array's own memory, or with a copy of any other or on a GPU."""
        if not isinstance(numpy_obj, np.ndarray):
            raise RuntimeError(f"expected a numpy array, but got {type(numpy_obj).__name__}")
        dtype = _types.from_element_type(numpy_obj.dtype.newbyteorder("="))
        return cls(np.require(numpy_obj, dtype, ["C", "A", "E"]), device=device_for(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Returns a value that reads the bits of `data` as another type of the same width."""
        dtype = _types.from_element_type(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtypes.bits(dtypes.as_dtype(dtype)) < 8:
            raise RuntimeError(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """Returns a tensor of zeros, given a numpy type or ONNX's number of one."""
        zeros = np.zeros(shape, _types.from_element_type(element_type))
        return cls(zeros, device=device_for(device_type, device_id))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Returns a value over the memory of another library's tensor; on a GPU, with a copy of it."""
        kind, number = data.__dlpack_device__()
        if kind == _DLPACK_CUDA:
            return cls(data, device=device_for("cuda", number))
        try:
            return cls.ortvalue_from_numpy(np.from_dlpack(data))
        except (RuntimeError, BufferError):
            # numpy has no bfloat16.
            return cls.ortvalue_from_numpy(_native.read_dlpack(data))

    def _tensor(self) -> Array | TensorHandle:
        if not isinstance(self._value, np.ndarray | TensorHandle):
            raise RuntimeError("the OrtValue holds no tensor")
        return self._value

    def has_value(self) -> bool:
        """Returns false for an absent optional, and for a bound output before its run."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Returns whether it holds one tensor."""
        return isinstance(self._value, np.ndarray | TensorHandle)

    def is_tensor_sequence(self) -> bool:
        """Returns whether it holds a sequence of tensors."""
        return isinstance(self._value, list) and "map(" not in self._kind

    def is_sparse_tensor(self) -> bool:
        """Returns false."""
        return False

    def shape(self) -> list[int]:
        """Returns the tensor's sizes."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """Returns its type in ONNX's notation, such as `tensor(float)`."""
        if self.is_tensor():
            return _types.notation(self._value.dtype)
        return _types.within(self._kind, "optional") or self._kind

    def element_type(self) -> int:
        """Returns ONNX's number for the type of its elements."""
        item = _types.from_notation(_types.within(self.data_type(), "seq") or "")
        return _types.number(self._tensor().dtype if item is None else item)

    def tensor_size_in_bytes(self) -> int:
        """Returns the bytes that the tensor takes."""
        return self._tensor().nbytes

    def device_name(self) -> str:
        """Returns `"cpu"`, `"cuda"` or `"webgpu"`."""
        return self._device.partition(":")[0].replace("wgpu", "webgpu")

    def data_ptr(self) -> int:
        """Returns the address of a tensor on the CPU. One on a GPU is shared through DLPack instead."""
        tensor = self._tensor()
        if isinstance(tensor, TensorHandle):
            raise RuntimeError(
                "a value on a GPU has no fixed address: bind it with bind_ortvalue_input or "
                "bind_ortvalue_output, and share it through DLPack"
            )
        return int(tensor.ctypes.data)

    def numpy(self) -> Array:
        """Returns the tensor. On the CPU the array shares its memory."""
        tensor = self._tensor()
        return np.asarray(tensor.numpy()) if isinstance(tensor, TensorHandle) else tensor.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Replaces the tensor's elements with as many of the same type."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"expected a numpy array or an OrtValue, but got {type(data).__name__}")
        own, new = self._tensor(), data._tensor() if isinstance(data, OrtValue) else data
        if _types.notation(new.dtype) != self.data_type() or math.prod(new.shape) != math.prod(own.shape):
            raise RuntimeError(
                f"a {self.data_type()} of shape {own.shape} cannot take the elements of a "
                f"{_types.notation(new.dtype)} of shape {new.shape}"
            )
        if isinstance(own, np.ndarray):
            own[...] = np.reshape(np.asarray(new), own.shape)
        else:
            shaped = new if new.shape == own.shape else np.reshape(np.asarray(new), own.shape)
            self._value = _store().put(shaped, self._device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **request: Any) -> Any:
        return self._tensor().__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each tensor of `src` into its partner in `dst`."""
    if len(src) != len(dst):
        raise RuntimeError(f"there are {len(src)} sources and {len(dst)} destinations")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
