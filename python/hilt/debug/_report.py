"""What a search has found."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from hilt._graph import dtypes
from hilt._graph.values import Array
from hilt.debug._text import printable


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def widened(array: Array) -> Array:
    """Narrow floats as `float32` and small integers as `int8`, in which numpy computes faster and better."""
    if is_float(array):
        return array.astype(np.float32) if array.itemsize < 4 else array
    return array.astype(np.int8) if array.dtype.name in dtypes.SMALL else array


def index_of(flat: int, array: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, array.shape)))


def _shown(number: float, digits: int) -> str:
    """An integer is never rounded, as it may be an id."""
    return f"{number:d}" if isinstance(number, int) else f"{number:.{digits}g}"


@dataclass(frozen=True)
class Statistics:
    """A summary of a tensor, in a `Report`.

    Attributes:
        dtype: The name of its dtype.
        shape: The size of each axis.
        min: The smallest of its finite elements, or `None` if it has none.
        max: The largest of them.
        mean: Their mean.
        nans: The number of NaNs.
        infinities: The number of infinities.
    """

    dtype: str
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, array: Array) -> Statistics:
        """Returns those of `array`."""
        if array.dtype.kind in "OSUT":
            return cls("string", array.shape)
        values, nans, infinities = widened(array), 0, 0
        if is_float(array) and not (finite := np.isfinite(values)).all():
            nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            values = values[finite]
        if not values.size:
            return cls(array.dtype.name, array.shape, nans=nans, infinities=infinities)
        with np.errstate(all="ignore"):
            mean = float(values.mean(dtype=np.float64))
        return cls(
            array.dtype.name, array.shape, values.min().item(), values.max().item(), mean, nans, infinities
        )

    def __str__(self) -> str:
        parts = [f"{self.dtype} {list(self.shape)}"]
        if self.min is not None and self.min == self.max:
            which = "finite ones " if self.nans + self.infinities else "all " * (math.prod(self.shape) > 1)
            parts.append(f"{which}{_shown(self.min, 6)}")
        elif self.min is not None and self.max is not None:
            parts.append(f"{_shown(self.min, 4)} to {_shown(self.max, 4)}, mean {self.mean:.4g}")
        parts += [
            f"{count} {what}" for count, what in [(self.nans, "NaN"), (self.infinities, "inf")] if count
        ]
        return ", ".join(parts)


@dataclass(frozen=True)
class Report:
    """Where a run went wrong, from `first_nonfinite` or `first_divergence`. Print it to read it.

    Attributes:
        tensor: The name of the tensor at fault.
        node: The name of the op that produced it.
        op_type: The type of that op.
        reason: A sentence that says what is wrong.
        index: The position of an element at fault, if there is one.
        output: A summary of the tensor.
        inputs: A summary of each tensor that the op read, by name.
        expected: A summary of what `first_divergence` compared the tensor with.
    """

    tensor: str
    node: str
    op_type: str
    reason: str
    index: tuple[int, ...] | None
    output: Statistics
    inputs: dict[str, Statistics]
    expected: Statistics | None = None

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("tensor", self.tensor), ("", str(self.output))]
        rows += [("expected", str(self.expected))] if self.expected else []
        rows.append(("node", f"{self.node} ({self.op_type})"))
        for name, statistics in self.inputs.items():
            rows += [("input", name), ("", str(statistics))]
        return rows

    def __str__(self) -> str:
        lines = [self.reason, *(f"  {label:<8}  {text}" for label, text in self._rows())]
        return "\n".join(map(printable, lines))
