"""The time that a call may take."""

from __future__ import annotations

import threading
import time

from hilt.errors import _invalid

# The actor times a run itself, and so stops it cleanly. The caller's limit is for a run that is still queued.
GRACE_SECONDS = 1.0


class Deadline:
    """A call's `timeout`, counted from now. It covers the waits for a turn and for other actors' handles."""

    __slots__ = ("_end", "timeout")

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise _invalid("a timeout must be a number of seconds, and not negative")
        self.timeout = timeout
        self._end: float | None = None
        if timeout is not None and timeout <= threading.TIMEOUT_MAX:
            self._end = time.monotonic() + timeout + GRACE_SECONDS

    def seconds_left(self) -> float | None:
        """How much longer the caller waits."""
        return None if self._end is None else max(0, self._end - time.monotonic())


NEVER = Deadline(None)
