"""ONNX's element types: their numbers, their names in its notation, and their dtypes."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from hilt._graph.dtypes import as_dtype

_NUMBERS = {
    **dict(zip(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64"), range(1, 8), strict=True)),
    **dict(zip(("string", "bool", "float16", "float64", "uint32", "uint64"), range(8, 14), strict=True)),
    **{"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20},
    **{"uint4": 21, "int4": 22, "float4_e2m1fn": 23, "float8_e8m0fnu": 24, "uint2": 25, "int2": 26},
    **{"float6_e2m3fn": 27, "float6_e3m2fn": 28},
}
_SPELLINGS = {
    **{
        "float32": "float",
        "float64": "double",
        "float4_e2m1fn": "float4e2m1",
        "float8_e8m0fnu": "float8e8m0",
    },
    **{"float6_e2m3fn": "float6e2m3", "float6_e3m2fn": "float6e3m2"},
}


def _notation(name: str) -> str:
    return f"tensor({_SPELLINGS.get(name, name.replace('_', ''))})"


_BY_NOTATION = {_notation(name): name for name in _NUMBERS}
_BY_NUMBER = {number: name for name, number in _NUMBERS.items()}


def _name(dtype: Any) -> str:
    try:
        return as_dtype(dtype).name
    except TypeError:
        raise RuntimeError(f"ONNX tensors of {dtype} are not supported") from None


def notation(dtype: Any) -> str:
    """Returns such a name as `tensor(float)`."""
    return _notation(_name(dtype))


def number(dtype: Any) -> int:
    """Returns the number in ONNX's `TensorProto.DataType`."""
    return _NUMBERS[_name(dtype)]


@functools.cache
def from_notation(kind: str) -> np.dtype[Any] | None:
    """Returns the dtype of a plain tensor's type, and `None` for any other."""
    return np.dtype(as_dtype(_BY_NOTATION[kind]).as_numpy_dtype) if kind in _BY_NOTATION else None


def from_element_type(element_type: Any) -> np.dtype[Any]:
    """Returns the dtype for a numpy type, or for ONNX's number of a type."""
    if not isinstance(element_type, numbers.Integral):
        dtype: np.dtype[Any] = np.dtype(element_type)
    elif int(element_type) in _BY_NUMBER:
        dtype = np.dtype(as_dtype(_BY_NUMBER[int(element_type)]).as_numpy_dtype)
    else:
        raise RuntimeError(f"ONNX's data type {element_type} is not supported")
    if _name(dtype) == "string":
        raise RuntimeError("strings cannot be bound, or put in an OrtValue")
    return dtype


def within(kind: str, container: str) -> str | None:
    """Returns `T` if `kind` is `container(T)`."""
    return kind[len(container) + 1 : -1] if kind.startswith(f"{container}(") else None
