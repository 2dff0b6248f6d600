"""Nested fetches. The actor sees only a list of names, so the caller's own containers need not be pickled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from hilt._native import Keep
from hilt.errors import _invalid
from hilt.ray._handle import RemoteHandle
from hilt.ray._link import Link
from hilt.ray._wire import Kept

MAX_DEPTH = 100

_Builder = Callable[[Iterator[Any]], Any]


class Fetches:
    """The names in a nest of fetches, and how to put results in their places."""

    def __init__(self, fetches: Any) -> None:
        self.names: list[tuple[str, bool]] = []
        self._build = self._read(fetches, kept=False, depth=0)

    def fill(self, link: Link, results: list[Any]) -> Any:
        return self._build(iter([RemoteHandle(link, it) if type(it) is Kept else it for it in results]))

    def _read(self, fetch: Any, kept: bool, depth: int) -> _Builder:
        if depth >= MAX_DEPTH:
            raise _invalid(f"fetches are nested more than {MAX_DEPTH} deep")
        if isinstance(fetch, Keep):
            return self._read(fetch._fetch, True, depth + 1)
        if isinstance(fetch, list | tuple):
            items = [self._read(item, kept, depth + 1) for item in fetch]
            make = list if isinstance(fetch, list) else getattr(fetch, "_make", tuple)
            return lambda results: make([item(results) for item in items])
        if isinstance(fetch, dict):
            entries = {key: self._read(item, kept, depth + 1) for key, item in fetch.items()}
            return functools.partial(_fill_dict, fetch.copy(), entries)
        self.names.append((name_of(fetch), kept))
        return next


def name_of(tensor: Any) -> str:
    if not isinstance(tensor, str):
        raise TypeError(f"the graph is in an actor, so give its tensors and ops by name, not as {tensor!r}")
    return str.__str__(tensor)


def _fill_dict(model: dict[Any, Any], entries: dict[Any, _Builder], results: Iterator[Any]) -> Any:
    filled = model.copy()
    for key, item in entries.items():
        filled[key] = item(results)
    return filled
