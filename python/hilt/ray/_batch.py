"""The steps that one actor takes together, in one call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from hilt.errors import OpError, UnavailableError
from hilt.ray._deadline import NEVER, Deadline
from hilt.ray._feeds import FeedDict, Parcel, items
from hilt.ray._fetches import name_of, with_handles
from hilt.ray._link import Call, Lease, Link
from hilt.ray._packing import pack, unpack
from hilt.ray._wire import dumps, reword


class Batch:
    """One step each of the streams under `keys`. An error names the one that caused it, by `label`."""

    def __init__(
        self, link: Link, keys: list[Any], label: Callable[[Any], str], deadline: Deadline = NEVER
    ) -> None:
        self.call, self.keys = Call(link, "a worker"), keys
        self._label, self._deadline, self._parcel = label, deadline, Parcel(link, deadline)
        # The names that each step feeds, and the values of all the steps in that order.
        self._names: list[tuple[str, ...]] = []
        self._values: list[Any] = []

    def feed(self, feed_dicts: Iterable[FeedDict]) -> None:
        """Takes each key's feeds."""
        checked: dict[tuple[Any, ...], tuple[str, ...]] = {}
        names, values = self._names, self._values
        try:
            for feed_dict in feed_dicts:
                feeds = feed_dict if type(feed_dict) is dict else dict(items(feed_dict))
                if (given := tuple(feeds)) not in checked:
                    checked[given] = tuple(map(name_of, given))
                for value in feeds.values():
                    values.append(value if type(value) is np.ndarray else self._parcel.value(value))
                names.append(checked[given])
        except Exception as error:
            self._blame(error, len(names))
            raise

    def send(self, streams: Iterable[Lease]) -> None:
        """Starts a step of each key's stream, unless the actor is known to be dead."""
        arguments = [stream.id for stream in streams], self._names, pack(self._values), self._deadline.timeout
        try:
            self.call.send("step_many", *arguments, sent=self._parcel.sent)
        except UnavailableError:
            return
        except OpError as error:
            values = iter(self._values)
            for position, names in enumerate(self._names):
                if not _can_be_sent(list(itertools.islice(values, len(names)))):
                    self._blame(error, position)
                    break
            raise

    def wait(self) -> tuple[list[Lease], Iterator[Any]] | None:
        """Returns each key's next stream, and all their results in order; or `None` if the actor is lost."""
        link = self.call.link
        if self.call.reply is None:
            return None
        try:
            numbers, results = self.call.wait(self._deadline.seconds_left())
        except Exception as error:
            if self.call.position is not None:
                self._blame(error, self.call.position)
            elif isinstance(error, UnavailableError) and link.down:
                return None
            raise
        streams = [Lease(link, number) for number in numbers]
        return streams, iter(with_handles(link, unpack(results, copy=True)))

    def _blame(self, error: Exception, position: int) -> None:
        key = self.keys[position]
        if isinstance(error, OpError):
            reword(error, f"stream {self._label(key)}: {error.message}")
            error.stream = key
        else:
            error.add_note(f"in stream {self._label(key)}")


def _can_be_sent(values: list[Any]) -> bool:
    try:
        dumps(values)
    except Exception:
        return False
    return True
