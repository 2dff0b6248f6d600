"""One stream in an actor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hilt._native import Snapshot
from hilt.ray._batch import Batch
from hilt.ray._call_lock import CallLock
from hilt.ray._deadline import NEVER, Deadline
from hilt.ray._feeds import FeedDict, Parcel, items
from hilt.ray._fetches import Fetches, name_of
from hilt.ray._handle import RemoteHandle
from hilt.ray._link import Call, Lease, Link, Unpicklable, lost


class Stream(Unpicklable):
    """A `hilt.Stream` whose state stays in an actor. Make one with `hilt.ray.Session.stream`.

    A call that fails or is interrupted leaves the state as it was. Calls from several threads take turns.
    """

    def __init__(self, fetches: Fetches, initial: Lease, now: Lease, call_lock: CallLock) -> None:
        self._fetches, self._initial, self._now = fetches, initial, now
        self._link, self._call_lock = now.link, call_lock

    def step(self, feed_dict: FeedDict = None, *, timeout: float | None = None) -> Any:
        """Runs one step and returns the fetches, or after `timeout` raises `DeadlineExceededError`."""
        deadline = Deadline(timeout)
        return self._in_turn(lambda: self._advance("step", feed_dict, deadline), deadline)

    def scan(self, feed_dict: Mapping[str, Any], *, timeout: float | None = None) -> Any:
        """Runs one step for each entry along the first axis of the feeds, in one call; stacks the fetches.

        `timeout` is for all the steps together.
        """
        deadline = Deadline(timeout)
        return self._in_turn(lambda: self._advance("scan", feed_dict, deadline), deadline)

    @property
    def state(self) -> dict[str, RemoteHandle]:
        """Each state's input name, with a new handle to its value."""
        now = self._now
        with Call(self._link, self) as call:
            return {name: RemoteHandle(self._link, kept) for name, kept in call.ask("state", now.id).items()}

    def reset(self) -> None:
        """Returns to the initial state."""
        self._link.check_open()
        self._in_turn(lambda: setattr(self, "_now", self._initial))

    def snapshot(self) -> Snapshot:
        """Returns the present state. Its values are copied to this process, so it outlives the actor."""
        return snapshot_of(self._now, self)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the state from a snapshot of a local or remote stream whose states have the same names."""
        self._in_turn(lambda: setattr(self, "_now", restored(self._initial, snapshot, self)))

    def fork(self) -> Stream:
        """Returns an independent stream in the same actor that starts from here. Nothing is copied."""
        self._link.check_open()
        return Stream(self._fetches, self._initial, self._now, self._call_lock)

    def _in_turn(self, work: Callable[[], Any], deadline: Deadline = NEVER) -> Any:
        return self._call_lock.run({self}, work, deadline)

    def _advance(self, how: str, feed_dict: FeedDict, deadline: Deadline) -> Any:
        link = self._link
        parcel = Parcel(link, deadline)
        feeds = parcel.feeds(feed_dict)
        with Call(link, self) as call:
            call.send("advance", how, self._now.id, feeds, deadline.timeout, sent=parcel.sent)
            number, values = call.wait(deadline.seconds_left())
            after, results = Lease(link, number), self._fetches.fill(link, values)
        self._now = after
        return results

    def __repr__(self) -> str:
        return f"<hilt.ray stream of {[name for name, _ in self._fetches.names]} in {self._link.name}>"


def step_together(link: Link, feeds: dict[Stream, FeedDict], deadline: Deadline) -> dict[Stream, Any]:
    """Steps streams of one actor, whose turns the caller has, and returns each one's fetches."""
    streams = list(feeds)
    batch = Batch(link, streams, lambda stream: f"{streams.index(stream) + 1} of {len(streams)}", deadline)
    batch.feed(feeds.values())
    with batch.call:
        batch.send(stream._now for stream in streams)
        if not (reply := batch.wait()):
            raise lost("the session and its streams", [link])
        after, values = reply
        results = {stream: stream._fetches.nested.fill(values) for stream in streams}
    # No Python code runs between these moves, so a Ctrl-C finds all of them made or none.
    list(map(setattr, streams, ["_now"] * len(streams), after))
    return results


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
