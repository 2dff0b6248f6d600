"""The steps that one worker takes in one call."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from hilt.errors import OpError, UnavailableError
from hilt.ray._feeds import FeedDict, Parcel
from hilt.ray._link import Call, Lease, Link
from hilt.ray._wire import dumps


class Batch:
    """Steps of keyed streams in one actor. An error names the key that caused it."""

    def __init__(self, link: Link) -> None:
        self.call, self._parcel = Call(link, "a worker"), Parcel(link)
        self.keys: list[Hashable] = []
        self._steps: list[tuple[int, dict[str, Any]]] = []

    def add(self, key: Hashable, stream: Lease, feed_dict: FeedDict) -> None:
        try:
            self._steps.append((stream.id, self._parcel.feeds(feed_dict)))
        except Exception as error:
            _blame(error, key)
            raise
        self.keys.append(key)

    def send(self) -> None:
        """Starts the steps, unless the actor is known to be dead."""
        try:
            self.call.send("advance", "step", self._steps, sent=self._parcel.sent)
        except UnavailableError:
            return
        except OpError as error:
            for key, step in zip(self.keys, self._steps, strict=True):
                if not _can_be_sent(step):
                    _blame(error, key)
                    break
            raise

    def wait(self) -> dict[Hashable, tuple[int, list[Any]]]:
        """Returns each key's next stream and results, or nothing if the actor is lost."""
        if self.call.reply is None:
            return {}
        try:
            return dict(zip(self.keys, self.call.wait(), strict=True))
        except Exception as error:
            if self.call.position is not None:
                _blame(error, self.keys[self.call.position])
            elif isinstance(error, UnavailableError) and self.call.link.down:
                return {}
            raise


def _can_be_sent(step: object) -> bool:
    try:
        dumps(step)
    except Exception:
        return False
    return True


def _blame(error: Exception, key: Hashable) -> None:
    if isinstance(error, OpError):
        error.message = f"stream {key!r}: {error.message}"
        error.args = error.node_def, error.op, error.message
    else:
        error.add_note(f"in stream {key!r}")
