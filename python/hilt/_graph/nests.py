"""Values in nested lists, tuples and dicts. `None` is an empty place, not a leaf."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    if isinstance(nest, list | tuple):
        for item in nest:
            yield from leaves(item)
    elif nest is not None:
        yield nest


def rebuild(nest: Any, values: Iterable[Any]) -> Any:
    """Returns `nest` with `values` in the place of its leaves."""
    values = iter(values)
    if isinstance(nest, dict):
        built = copy.copy(nest)
        built.update({key: rebuild(nest[key], values) for key in sorted(nest)})
        return built
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([rebuild(item, values) for item in nest])
    return None if nest is None else next(values)


def outline(nest: Any) -> Any:
    """Returns the nesting alone, to compare and to show."""
    return rebuild(nest, itertools.repeat("tensor"))
