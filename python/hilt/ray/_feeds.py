"""Feeds on their way to an actor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from hilt._native import EagerBase, TensorHandle, read_dlpack
from hilt.errors import _invalid
from hilt.ray._deadline import NEVER, Deadline
from hilt.ray._fetches import name_of
from hilt.ray._handle import RemoteHandle
from hilt.ray._link import Call, Lease, Link
from hilt.ray._wire import Exact, Held, Sent

FeedDict: TypeAlias = "Mapping[str, Any] | None"


class Parcel:
    """Packs the feeds of one call to `link`, and keeps what they name alive until it is dropped."""

    def __init__(self, link: Link, deadline: Deadline = NEVER) -> None:
        link.check_open()
        self._link, self._deadline = link, deadline
        self._leases: list[Lease] = []
        self._positions: dict[Lease, int] = {}
        self.sent: list[Any] = []

    def feeds(self, feed_dict: FeedDict) -> dict[str, Any]:
        return {name_of(name): self.value(value) for name, value in items(feed_dict)}

    def value(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value
        if not isinstance(value, RemoteHandle):
            return portable(value)
        if value._link.closed:
            raise _invalid(f"{value!r} cannot be fed: {value._link.closed}")
        lease = value._held()
        if lease.link is self._link:
            self._leases.append(lease)
            return Held(lease.id)
        if lease not in self._positions:
            with Call(lease.link, value) as call:
                call.send("export", [lease.id])
                self.sent.append(call.wait(self._deadline.seconds_left()))
            self._positions[lease] = len(self.sent) - 1
        return Sent(self._positions[lease])


def items(mapping: FeedDict) -> Any:
    if mapping is None:
        return ()
    if not isinstance(mapping, dict | Mapping):
        raise TypeError(f"expected a mapping whose keys are tensors' names, not {type(mapping).__name__}")
    return mapping.items()


def portable(value: Any) -> Any:
    """Returns a feed in a form that means the same in any actor."""
    if isinstance(value, TensorHandle):
        raise _invalid(f"{value!r} is from another session, in this process; feed its .numpy()")
    if isinstance(value, EagerBase | RemoteHandle):
        return Exact(value.numpy())
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return Exact(read_dlpack(value))
    return value
