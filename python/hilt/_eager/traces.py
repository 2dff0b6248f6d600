"""The traces that a function keeps. One that is dropped is made again if it is needed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# It keeps the most recently used, but beyond the fewest only while their own constants are small.
_MOST, _FEWEST, _CONSTANT_BYTES = 128, 16, 32 << 20
# Both counts grow by one for each set of objects among the arguments, such as the instances of a method.
_MOST_OWNERS = 1024


class _Entry(Generic[T]):
    def __init__(self, trace: T | None, nbytes: int, used: int, objects: list[weakref.ref[Any]]) -> None:
        self.trace, self.nbytes, self.used, self.objects = trace, nbytes, used, objects
        self.owners = tuple(id(reference()) for reference in objects)


class Traces(Generic[T]):
    """Traces by signature. Any thread may get one, but only one at a time may put one."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry[T]] = {}
        # The readers of each trace's seeded ops. They outlast the trace, or its draws would start again.
        self._readers: dict[Hashable, tuple[list[int], list[weakref.ref[Any]]]] = {}
        self._clock = itertools.count()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.used = next(self._clock)
        return entry.trace

    def readers(self, key: Hashable) -> list[int]:
        return self._readers.get(key, ([], []))[0]

    def put(
        self, key: Hashable, trace: T | None, nbytes: int, objects: Sequence[Any], readers: list[int]
    ) -> None:
        """Keeps `trace` for no longer than the `objects` that `key` knows by their identity."""
        table = weakref.ref(self)

        def forget(_: object) -> None:
            if (traces := table()) is not None:
                traces._entries.pop(key, None)
                traces._readers.pop(key, None)

        watched = [weakref.ref(item, forget) for item in objects]
        self._entries[key] = _Entry(trace, nbytes, next(self._clock), watched)
        if readers:
            self._readers[key] = readers, watched
        if len(self._entries) > _FEWEST:
            self._drop_the_oldest()

    def _drop_the_oldest(self) -> None:
        # An object may go at any moment, and take its entries with it.
        entries = sorted(self._entries.copy().items(), key=lambda item: item[1].used, reverse=True)
        extra = min(len({entry.owners for _, entry in entries if entry.owners}), _MOST_OWNERS)
        totals = itertools.accumulate(entry.nbytes for _, entry in entries)
        for rank, ((key, _), total) in enumerate(zip(entries, totals, strict=True)):
            if rank >= extra + (_MOST if total <= _CONSTANT_BYTES else _FEWEST):
                self._entries.pop(key, None)
