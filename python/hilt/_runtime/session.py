"""Sessions. The calls that must be fast are inherited from the native base class."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hilt import _native
from hilt._graph import dtypes
from hilt._graph.graph import Graph
from hilt.errors import UnavailableError

_native.set_package_roots([root for root in sys.path if isinstance(root, str) and root])


_EXIT_GRACE_SECONDS = 0.05


@atexit.register
def _prepare_to_exit() -> None:
    # Daemon threads start no more calls, and get a moment to finish the present one.
    _native.begin_exit()
    if threading.active_count() > 1:
        time.sleep(_EXIT_GRACE_SECONDS)
    # A driver may crash if the process ends while it works. One that is lost has nothing left to do.
    with contextlib.suppress(UnavailableError):
        _native.finish_gpu_work()


@dataclass(frozen=True, slots=True)
class Stats:
    """A session's counters. Bytes count when they cross a boundary, whether or not they are copied."""

    live_handles: int
    live_handle_bytes: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_between_devices: int
    host_fallbacks: int
    plans_built: int
    kernels_prepared: int
    binding_nanoseconds: int
    batched_steps: int


@dataclass(frozen=True, slots=True)
class HandleInfo:
    """A tensor that a session holds. This record does not keep it alive."""

    handle: str
    op: str
    dtype: dtypes.DType
    shape: tuple[int, ...]
    device: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device: its full name, and its kind, such as `"CPU"`."""

    name: str
    device_type: str


def _describe(names: list[str]) -> list[DeviceInfo]:
    return [DeviceInfo(name, name.split(":")[-2]) for name in names]


def list_devices() -> list[DeviceInfo]:
    """Returns this machine's devices. Further logical CPU devices, such as `"cpu:1"`, exist on demand."""
    return _describe(_native.list_devices())


class Session(_native.SessionBase):
    """Runs a graph, and holds the tensors behind its handles. Many threads may use one session at once.

    Ops run on `device` unless they name another, and one run uses at most `threads` threads, by default one
    for each core. A `with` block closes the session at its end.
    """

    _graph: Graph
    _pins: object

    def __new__(cls, graph: Graph, *, device: str = "cpu", threads: int | None = None) -> Self:
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a hilt.Graph, but got {type(graph).__name__}; see hilt.load")
        session = super().__new__(cls, graph, device, threads)
        session._graph, session._pins = graph, graph._live.pins()
        return session

    @property
    def graph(self) -> Graph:
        """The graph that it runs."""
        return self._graph

    async def run_async(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """`run`, which leaves the event loop free. If its task is cancelled, the work stops."""
        from hilt._runtime import awaiting  # asyncio is slow to import

        return await awaiting.complete(self._begin(fetches, feed_dict))

    def stats(self) -> Stats:
        """Returns the counters as they are now."""
        return Stats(*self._stats())

    def live_handles(self) -> list[HandleInfo]:
        """Returns what is held behind handles, oldest first."""
        return [
            HandleInfo(handle, op, dtypes.from_code(code), tuple(shape), device, nbytes)
            for handle, op, code, shape, device, nbytes in self._live_handles()
        ]

    def list_devices(self) -> list[DeviceInfo]:
        """Returns this machine's devices, and the logical ones that this session has used."""
        return _describe(self._devices())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
