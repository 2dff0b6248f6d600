"""One stream in an actor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hilt._native import Snapshot
from hilt.ray._call_lock import CallLock
from hilt.ray._feeds import FeedDict, Parcel, items
from hilt.ray._fetches import Fetches, name_of
from hilt.ray._handle import RemoteHandle
from hilt.ray._link import Call, Lease, Link, Unpicklable


class Stream(Unpicklable):
    """A `hilt.Stream` whose state stays in an actor. Make one with `hilt.ray.Session.stream`.

    A call that fails or is interrupted leaves the state as it was. Calls from several threads take turns.
    """

    def __init__(self, fetches: Fetches, initial: Lease, now: Lease) -> None:
        self._fetches, self._initial, self._now = fetches, initial, now
        self._link, self._call_lock = now.link, CallLock()

    def step(self, feed_dict: FeedDict = None) -> Any:
        """Runs one step, and returns the fetches."""
        return self._call_lock.run(None, lambda: self._advance("step", feed_dict))

    def scan(self, feed_dict: Mapping[str, Any]) -> Any:
        """Runs one step for each entry along the first axis of the feeds, in one call; stacks the fetches."""
        return self._call_lock.run(None, lambda: self._advance("scan", feed_dict))

    @property
    def state(self) -> dict[str, RemoteHandle]:
        """Each state's input name, with a new handle to its value."""
        now = self._now
        with Call(self._link, self) as call:
            return {name: RemoteHandle(self._link, kept) for name, kept in call.ask("state", now.id).items()}

    def reset(self) -> None:
        """Returns to the initial state."""
        self._link.check_open()
        self._call_lock.run(None, lambda: setattr(self, "_now", self._initial))

    def snapshot(self) -> Snapshot:
        """Returns the present state. Its values are copied to this process, so it outlives the actor."""
        return snapshot_of(self._now, self)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the state from a snapshot of a local or remote stream whose states have the same names."""
        self._call_lock.run(None, lambda: setattr(self, "_now", restored(self._initial, snapshot, self)))

    def fork(self) -> Stream:
        """Returns an independent stream in the same actor that starts from here. Nothing is copied."""
        self._link.check_open()
        return Stream(self._fetches, self._initial, self._now)

    def _advance(self, how: str, feed_dict: FeedDict) -> Any:
        link = self._link
        parcel = Parcel(link)
        steps = [(self._now.id, parcel.feeds(feed_dict))]
        with Call(link, self) as call:
            [(number, values)] = call.ask("advance", how, steps, sent=parcel.sent)
            after, results = Lease(link, number), self._fetches.fill(link, values)
        self._now = after
        return results

    def __repr__(self) -> str:
        return f"<hilt.ray stream of {[name for name, _ in self._fetches.names]} in {self._link.name}>"


def state_names(state: Mapping[str, str] | None) -> dict[str, str]:
    return {name_of(source): name_of(output) for source, output in items(state)}


def opened(link: Link, fetches: Fetches, state: dict[str, str], initial: FeedDict) -> Lease:
    """Returns a new stream at its initial state."""
    parcel = Parcel(link)
    feeds = parcel.feeds(initial)
    with Call(link, "the session") as call:
        return Lease(link, call.ask("stream", fetches.names, state, feeds, sent=parcel.sent))


def snapshot_of(stream: Lease, subject: object) -> Snapshot:
    with Call(stream.link, subject) as call:
        snapshot: Snapshot = call.ask("read", stream.id)
    return snapshot


def restored(like: Lease, snapshot: Snapshot, subject: object) -> Lease:
    """Returns a fork of `like` that has the state of `snapshot`."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"expected a hilt.Snapshot, but got {type(snapshot).__name__}")
    with Call(like.link, subject) as call:
        return Lease(like.link, call.ask("restore", like.id, snapshot))
