"""Feeds and results as onnxruntime takes and gives them. No array is ever cast."""

from __future__ import annotations

from typing import Any

import numpy as np

from hilt._native import TensorHandle
from hilt._runtime.session import Session
from hilt.onnxruntime import _types
from hilt.onnxruntime._errors import InvalidArgument, status
from hilt.onnxruntime._ort_value import OrtValue


def _mismatch(name: str, actual: str, expected: str) -> Exception:
    return status(
        InvalidArgument,
        f"Unexpected input data type for {name!r}. Actual: ({actual}) , expected: ({expected})",
    )


def to_feed(value: Any, name: str, kind: str, session: Session) -> Any:
    """Returns what `session` takes for `value`, which is given for the input `name` of type `kind`."""
    if (item := _types.within(kind, "optional")) is not None:
        is_absent = value is None or (isinstance(value, OrtValue) and not value.has_value())
        return [] if is_absent else [to_feed(value, name, item, session)]
    if isinstance(value, OrtValue):
        if value.data_type() != kind:
            raise _mismatch(name, value.data_type(), kind)
        return session.put(value._value) if isinstance(value._value, TensorHandle) else value._value
    if isinstance(value, np.ndarray):
        if _types.notation(value.dtype) != kind:
            raise _mismatch(name, _types.notation(value.dtype), kind)
        if value.dtype != object:
            return value
        # pandas has `None` or NaN for a missing string, and models are fitted on what `str` makes of those.
        items = [item if isinstance(item, str | bytes) else str(item) for item in value.flat]
        return np.array(items, object).reshape(value.shape)
    if isinstance(value, dict) and kind.startswith("map("):
        return value
    if isinstance(value, list):
        if (item := _types.within(kind, "seq")) is not None:
            return [to_feed(each, name, item, session) for each in value]
        if (dtype := _types.from_notation(kind)) is not None:
            try:
                return np.array(value, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise RuntimeError(
                    f"Could not create tensor from the list for input {name!r}: {error}"
                ) from None
    raise RuntimeError(f"input {name!r} is a {kind}, and cannot be made from a {type(value).__name__}")


def to_result(value: Any, kind: str) -> Any:
    """Returns what onnxruntime gives for `value`, which Hilt has given for an output of type `kind`."""
    if "map(" in kind or isinstance(value, dict):
        return value
    if (item := _types.within(kind, "optional")) is not None:
        return to_result(value[0], item) if value else None
    if isinstance(value, list):
        return [to_result(each, _types.within(kind, "seq") or "") for each in value]
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype != object:
        return array
    return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
