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
from hilt._graph.dtypes import DType, from_code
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
    """A session's counters, from `Session.stats`.

    Bytes count when they cross a boundary, whether or not they have to be copied.

    Attributes:
        live_handles: The number of tensors that are held behind handles.
        live_handle_bytes: The size of those tensors.
        bytes_to_device: The bytes of the values that have been fed or put.
        bytes_to_host: The bytes of the results that have been fetched or read.
        bytes_between_devices: The bytes that have moved from one device to another.
        host_fallbacks: The ops that have run on the CPU because their device could not run them.
        plans_built: The plans that have been compiled, one for each new set of feeds, fetches and ranks.
        kernels_prepared: The kernels that have been set up for new sizes.
        binding_nanoseconds: The time that setting up for new sizes has taken.
        batched_steps: The steps that have run in a batch with others.
    """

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
    """A tensor that a session holds, from `Session.live_handles`. This record does not keep it alive.

    Attributes:
        handle: The handle as a string.
        op: The name of the op that made the tensor.
        dtype: The type of its elements.
        shape: The size of each axis.
        device: The full name of the device that holds it.
        nbytes: Its size in bytes.
    """

    handle: str
    op: str
    dtype: DType
    shape: tuple[int, ...]
    device: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device that ops can run on, from `hilt.list_devices`.

    Attributes:
        name: Its full name, which any `device` argument takes.
        device_type: Its kind, such as `"CPU"`.
    """

    name: str
    device_type: str


def _describe(names: list[str]) -> list[DeviceInfo]:
    return [DeviceInfo(name, name.split(":")[-2]) for name in names]


def list_devices() -> list[DeviceInfo]:
    """Returns this machine's devices, with the CPU first.

    Further logical CPU devices, such as `"cpu:1"`, exist as soon as they are used.

    Example:
        ```python
        print(hilt.list_devices()[0].device_type)  # CPU
        ```
    """
    return _describe(_native.list_devices())


class Session(_native.Session):
    """Runs a graph, and holds its handles, variables and queues.

    Many threads may use one session at once. A `with` block closes the session at its end.

    Args:
        graph: The graph to run, from `hilt.load` or built with ops. Ops may still be added to it.
        device: Where ops run unless they name another device, such as `"cpu"`, `"cuda:0"` or `"wgpu"`.
        threads: The most threads that one run may use. The default is one for each core.

    Raises:
        TypeError: `graph` is not a `hilt.Graph`.
        InvalidArgumentError: The device's name is malformed, or `threads` is less than 1.
        UnavailableError: This machine has no such device.

    Example:
        ```python
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [2])
            y = x * 10

        with hilt.Session(graph, threads=1) as sess:
            print(sess.run(y, {x: [1, 2]}))  # [10. 20.]
        ```
    """

    _graph: Graph
    _pins: object
    _device: str

    def __new__(cls, graph: Graph, *, device: str = "cpu", threads: int | None = None) -> Self:
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a hilt.Graph, but got {type(graph).__name__}; see hilt.load")
        session = super().__new__(cls, graph, device, threads)
        session._graph, session._pins, session._device = graph, graph._live.pins(), device
        return session

    @property
    def graph(self) -> Graph:
        """The graph that it runs."""
        return self._graph

    async def run_async(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """Does what `run` does for asyncio, and leaves the event loop free meanwhile.

        If the task is cancelled, the work stops. For a time limit, use `asyncio.timeout`.

        Args:
            fetches: What to compute, as for `run`.
            feed_dict: The values to feed. Do not change its arrays until the run has returned.

        Returns:
            The results, nested as `fetches` is.

        Raises:
            InvalidArgumentError: A fetch or a feed is wrong. The other errors of `run` are raised too.

        Example:
            ```python
            import asyncio

            with hilt.Graph().as_default() as graph:
                x = hilt.placeholder(hilt.float32, [])

            print(asyncio.run(hilt.Session(graph).run_async(x + 1, {x: 2})))  # 3.0
            ```
        """
        from hilt._runtime import awaiting  # asyncio is slow to import

        return await awaiting.complete(self._begin(fetches, feed_dict))

    def stats(self) -> Stats:
        """Returns the session's counters as they are now.

        Example:
            ```python
            with hilt.Graph().as_default() as graph:
                x = hilt.placeholder(hilt.float32, [3])

            sess = hilt.Session(graph)
            sess.run(hilt.reduce_sum(x), {x: [1, 2, 3]})
            print(sess.stats().bytes_to_device, sess.stats().bytes_to_host)  # 12 4
            ```
        """
        return Stats(*self._stats())

    def live_handles(self) -> list[HandleInfo]:
        """Returns a record of each tensor that is held behind a handle, oldest first.

        Example:
            ```python
            sess = hilt.Session(hilt.Graph())
            handle = sess.put(np.zeros(5, np.float32))
            print([info.nbytes for info in sess.live_handles()])  # [20]
            ```
        """
        return [
            HandleInfo(handle, op, from_code(code), tuple(shape), device, nbytes)
            for handle, op, code, shape, device, nbytes in self._live_handles()
        ]

    def list_devices(self) -> list[DeviceInfo]:
        """Returns this machine's devices, and the logical ones that this session has used."""
        return _describe(self._devices())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        try:
            self._context().check_open()
        except RuntimeError:
            return f"<hilt.Session of {self._graph!r}, closed>"
        return f"<hilt.Session of {self._graph!r} on {self._device!r}>"
