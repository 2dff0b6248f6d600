"""Nested fetches. The actor sees only a list of names, so the caller's own containers need not be pickled."""

from __future__ import annotations

from typing import Any

from hilt._native import NestedFetches
from hilt.ray._handle import RemoteHandle
from hilt.ray._link import Link
from hilt.ray._wire import Kept


class Fetches:
    """The names in a nest of fetches, and how to put results in their places."""

    def __init__(self, fetches: Any) -> None:
        self.nested = NestedFetches(fetches)
        self.names = [(name_of(fetch), kept) for fetch, kept in self.nested.leaves]

    def fill(self, link: Link, results: list[Any]) -> Any:
        return self.nested.fill(with_handles(link, results))


def with_handles(link: Link, results: list[Any]) -> list[Any]:
    return [RemoteHandle(link, result) if type(result) is Kept else result for result in results]


def name_of(tensor: Any) -> str:
    if not isinstance(tensor, str):
        raise TypeError(f"the graph is in an actor, so give its tensors and ops by name, not as {tensor!r}")
    return str.__str__(tensor)
