"""Values in nested lists, tuples and dicts. `None` is an empty place, not a leaf."""

from __future__ import annotations

import itertools
from typing import Any

from hilt._native import leaves as leaves
from hilt._native import rebuild as rebuild


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def outline(nest: Any) -> Any:
    """Returns the nesting alone, to compare and to show."""
    return rebuild(nest, itertools.repeat("tensor"))
