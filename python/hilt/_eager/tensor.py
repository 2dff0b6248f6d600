"""Tensors that have a value."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from hilt import _native
from hilt._graph import dtypes
from hilt._graph.shapes import TensorShape
from hilt._graph.tensor import Tensor


def show(value: Any) -> str:
    """Returns a value as a `repr` shows it: a matrix starts on a line of its own."""
    text = np.array2string(np.asarray(value), separator=", ")
    return f"\n{text}" if "\n" in text else text


class EagerTensor(_native.EagerBase, Tensor):
    """A value that never changes, and that stays where it was computed."""

    __slots__ = ()

    @property
    def dtype(self) -> dtypes.DType:
        """The type of its elements."""
        return dtypes.from_code(self._code)

    @property
    def shape(self) -> TensorShape:
        """The size of each axis."""
        return TensorShape(self._sizes)

    @property
    def _key(self) -> Hashable:
        return self._resource or id(self)

    def _item(self) -> Any:
        if self.shape.num_elements() != 1:
            raise TypeError(f"a tensor of shape {self.shape} is not one number")
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __len__(self) -> int:
        if not self._sizes:
            raise TypeError("a scalar has no length")
        return self._sizes[0]

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec or not self._sizes else str(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        try:
            value = show(self)
        except ImportError:
            value = "<needs the ml_dtypes package>"
        return f"<hilt.Tensor shape={self.shape} dtype={self.dtype.name} numpy={value}>"
