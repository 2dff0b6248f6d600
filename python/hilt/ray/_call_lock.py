"""A lock for whole calls on streams, which threads get in the order in which they ask."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Set
from typing import TypeVar

from hilt.errors import DeadlineExceededError, FailedPreconditionError
from hilt.ray._deadline import NEVER, Deadline

T = TypeVar("T")

POLL_SECONDS = 0.001


class _Request:
    __slots__ = ("keys", "lock", "thread")

    def __init__(self, keys: Set[Hashable] | None) -> None:
        self.keys, self.lock, self.thread = keys, threading.Lock(), threading.get_ident()

    def overlaps(self, other: _Request) -> bool:
        return self.keys is None or other.keys is None or not self.keys.isdisjoint(other.keys)

    def wait(self, deadline: Deadline) -> None:
        """Returns once the request's work has ended."""
        # Polled, since a Ctrl-C just after a timed `acquire` would leave the lock held.
        while self.lock.locked() and (seconds := deadline.seconds_left()) is not None:
            if not seconds:
                raise DeadlineExceededError(None, None, "the step timed out waiting for its stream's turn")
            time.sleep(POLL_SECONDS)
        with self.lock:
            pass


class CallLock:
    """A queue in which work waits only for earlier work on the same keys."""

    def __init__(self) -> None:
        self._queue: list[_Request] = []

    def run(self, keys: Set[Hashable] | None, work: Callable[[], T], deadline: Deadline = NEVER) -> T:
        """Returns `work()`, run once all earlier work on `keys` has ended. `None` stands for every key."""
        request = _Request(keys)
        # Others wait on this lock alone, and `with` releases it wherever a Ctrl-C lands.
        with request.lock:
            try:
                self._queue.append(request)
                queue = self._queue[:]
                earlier = [other for other in queue[: queue.index(request)] if request.overlaps(other)]
                if any(other.thread == request.thread and other.lock.locked() for other in earlier):
                    raise FailedPreconditionError(
                        None, None, "a stream cannot be used from within one of its own calls"
                    )
                for other in earlier:
                    other.wait(deadline)
                return work()
            finally:
                if request in self._queue:
                    self._queue.remove(request)
