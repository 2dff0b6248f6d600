"""Shapes of which only a part may be known."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from hilt._graph.dtypes import DType, DTypeLike, as_dtype, float32
from hilt.errors import _invalid

if TYPE_CHECKING:
    from hilt._protos.schema import TensorShapeProto

ShapeLike: TypeAlias = "TensorShape | Iterable[int | None] | int | None"


class _Size(int):
    """A known size, with the `value` that TensorFlow 1's `Dimension` has."""

    value = property(int)


class _UnknownSize:
    value = None

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _UnknownSize)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


_UNKNOWN_SIZE = _UnknownSize()


class TensorShape:
    """The sizes of a tensor's axes. A size of `None` is unknown; so is the rank of `TensorShape(None)`."""

    __slots__ = ("_dims",)
    _dims: tuple[int | None, ...] | None

    def __init__(self, dims: ShapeLike) -> None:
        if dims is None or isinstance(dims, TensorShape):
            self._dims = None if dims is None else dims._dims
            return
        if not isinstance(dims, Iterable) and hasattr(dims, "unknown_rank"):
            proto: Any = dims
            self._dims = (
                None
                if proto.unknown_rank
                else tuple(None if axis.size < 0 else axis.size for axis in proto.dim)
            )
            return
        sizes: Iterable[Any] = dims if isinstance(dims, Iterable) else [dims]
        self._dims = tuple(
            None if size is None or size is _UNKNOWN_SIZE else operator.index(size) for size in sizes
        )
        if any(size is not None and not 0 <= size < 2**63 for size in self._dims):
            raise _invalid(f"{list(self._dims)} is not a shape; an unknown size is None")

    def __reduce__(self) -> tuple[object, ...]:
        return TensorShape, (self._dims,)

    @property
    def rank(self) -> int | None:
        """The number of axes, or `None` if it is unknown."""
        return None if self._dims is None else len(self._dims)

    ndims = rank

    @property
    def dims(self) -> list[Any] | None:
        """Its sizes, or `None` if the rank is unknown. Each has a `value`, and a known one is an `int`."""
        return (
            None
            if self._dims is None
            else [_UNKNOWN_SIZE if size is None else _Size(size) for size in self._dims]
        )

    def as_list(self) -> list[int | None]:
        """Returns the sizes. The rank must be known."""
        if self._dims is None:
            raise ValueError("the rank of this shape is unknown")
        return list(self._dims)

    def as_proto(self) -> TensorShapeProto:
        """Returns it as TensorFlow's message."""
        from hilt._protos.schema import TensorShapeProto  # Few programs need messages.

        sizes = self._native()
        return TensorShapeProto(unknown_rank=sizes is None, dim=[{"size": size} for size in sizes or ()])

    @classmethod
    def _from_native(cls, sizes: Iterable[int] | None) -> TensorShape:
        return cls(None if sizes is None else [None if size < 0 else size for size in sizes])

    def _native(self) -> tuple[int, ...] | None:
        return None if self._dims is None else tuple(-1 if size is None else size for size in self._dims)

    def is_fully_defined(self) -> bool:
        """Returns whether every size is known."""
        return self._dims is not None and None not in self._dims

    def num_elements(self) -> int | None:
        """Returns the product of the sizes, or `None` if any is unknown."""
        return math.prod(size or 0 for size in self) if self.is_fully_defined() else None

    def is_compatible_with(self, other: ShapeLike) -> bool:
        """Returns whether one tensor could have both shapes."""
        ours, theirs = self._dims, TensorShape(other)._dims
        if ours is None or theirs is None:
            return True
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(a is None or b is None or a == b for a, b in pairs)

    def merge_with(self, other: ShapeLike) -> TensorShape:
        """Returns all that either shape says, or raises `ValueError` if they are not compatible."""
        theirs = TensorShape(other)
        if not self.is_compatible_with(theirs):
            raise _invalid(f"the shapes {self} and {theirs} are not compatible")
        if not (self and theirs):
            return self or theirs
        return TensorShape([a if b is None else b for a, b in zip(self, theirs, strict=True)])

    def concatenate(self, other: ShapeLike) -> TensorShape:
        """Returns these axes followed by those of `other`."""
        theirs = TensorShape(other)._dims
        return TensorShape(None if self._dims is None or theirs is None else self._dims + theirs)

    __add__ = concatenate

    def __radd__(self, other: ShapeLike) -> TensorShape:
        return TensorShape(other).concatenate(self)

    @overload
    def __getitem__(self, index: int) -> int | None: ...
    @overload
    def __getitem__(self, index: slice) -> TensorShape: ...
    def __getitem__(self, index: int | slice) -> TensorShape | int | None:
        if isinstance(index, slice):
            return TensorShape(None if self._dims is None else self._dims[index])
        return None if self._dims is None else self._dims[index]

    def __iter__(self) -> Iterator[int | None]:
        return iter(self.as_list())

    def __len__(self) -> int:
        return len(self.as_list())

    def __bool__(self) -> bool:
        return self._dims is not None

    def __eq__(self, other: Any) -> bool:
        try:
            return self._dims == TensorShape(other)._dims
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return hash(self._dims)

    def __str__(self) -> str:
        return "<unknown>" if self._dims is None else str(self._dims)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._dims is None else list(self._dims)})"


class TensorSpec:
    """The shape and dtype of a tensor."""

    __slots__ = ("_fields",)

    def __init__(self, shape: ShapeLike, dtype: DTypeLike = float32, name: str | None = None) -> None:
        self._fields = TensorShape(shape), as_dtype(dtype), name

    def __reduce__(self) -> tuple[object, ...]:
        return TensorSpec, self._fields

    @property
    def shape(self) -> TensorShape:
        """What is known of the shape."""
        return self._fields[0]

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._fields[1]

    @property
    def name(self) -> str | None:
        """The name that it was given."""
        return self._fields[2]

    def is_compatible_with(self, spec_or_tensor: Any) -> bool:
        """Returns whether another spec, or a tensor, has this dtype and could have this shape."""
        return self.dtype == spec_or_tensor.dtype and self.shape.is_compatible_with(spec_or_tensor.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r})"
