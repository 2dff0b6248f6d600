"""Many small values as a few stacked arrays, since pickling an array costs far more than its bytes."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np

from hilt._graph.values import Array
from hilt.ray._wire import SMALL_ARRAY_BYTES


class Stack(NamedTuple):
    """Arrays, or numpy scalars, of one dtype and shape, and the place of each among the packed values."""

    places: list[int]
    rows: Array
    scalars: bool


class Packed(NamedTuple):
    """A list of values. Those that are in `stacks` have `None` in their places in `loose`."""

    loose: list[Any]
    stacks: list[Stack]


def pack(values: list[Any]) -> Packed:
    alike: dict[tuple[Any, Any], list[int]] = collections.defaultdict(list)
    for place, value in enumerate(values):
        if type(value) is np.ndarray:
            alike[value.dtype, value.shape].append(place)
        elif isinstance(value, np.generic):
            alike[value.dtype, None].append(place)
    loose, stacks = values[:], []
    for (dtype, shape), places in alike.items():
        members = [values[place] for place in places]
        if _gain_by_stacking(members):
            stacks.append(Stack(places, np.array(members, dtype), shape is None))
            for place in places:
                loose[place] = None
    return Packed(loose, stacks)


def _gain_by_stacking(members: list[Any]) -> bool:
    first = members[0]
    # To numpy, bfloat16 and the small types are of the kind "V", as records are.
    numbers = first.dtype.kind in "biufV" and first.dtype.names is None
    # A pickle holds an array once, however often it is named.
    return numbers and first.nbytes <= SMALL_ARRAY_BYTES and any(other is not first for other in members)


def unpack(packed: Packed, *, copy: bool) -> list[Any]:
    """Returns the values. Without `copy`, an array may be a view that keeps its whole stack alive."""
    values = packed.loose
    for places, rows, scalars in packed.stacks:
        members: Any = rows
        if not scalars:
            if rows.ndim == 1:
                members = [rows[index, ...] for index in range(len(rows))]
            if copy:
                members = map(np.ndarray.copy, members)
        for place, member in zip(places, members, strict=True):
            values[place] = member
    return values
