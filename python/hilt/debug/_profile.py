"""Where a run's time goes."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hilt import _native
from hilt._runtime.session import Session
from hilt.debug import _text
from hilt.debug._walk import Walk, progress

_MOST_RUNS, _ENOUGH_SECONDS = 21, 1.0
# Trace viewers give up on much more, which only a long loop reaches.
_MOST_EVENTS = 200_000


@dataclass(frozen=True)
class Kernel:
    """Work that runs as one piece, for the `nodes` that were fused into it. The figures sum its `calls`."""

    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    device: str
    calls: int
    seconds: float
    bytes_written: int


class Profile:
    """The kernels of one run, slowest first, in `rows`; and their sum, `seconds`. Print it to read it."""

    def __init__(
        self, kernels: list[tuple[list[tuple[str, str]], str]], events: list[tuple[int, float, int]]
    ) -> None:
        starts = [0.0, *(end for _, end, _ in events)]
        calls: list[list[tuple[float, int]]] = [[] for _ in kernels]
        for start, (kernel, end, size) in zip(starts, events, strict=False):
            calls[kernel].append((end - start, size))
        self._kernels = [
            Kernel(
                tuple(name for name, _ in nodes),
                tuple(op_type for _, op_type in nodes),
                _text.device(device),
                len(timings),
                sum(seconds for seconds, _ in timings),
                sum(size for _, size in timings),
            )
            for (nodes, device), timings in zip(kernels, calls, strict=True)
        ]
        self._events = list(zip(starts, events[:_MOST_EVENTS], strict=False))
        self.rows = sorted(self._kernels, key=lambda kernel: -kernel.seconds)
        self.seconds = starts[-1]

    def _cells(self) -> list[list[str]]:
        cells = [["time", "share", "writes", "ops", "nodes"]]
        for row in self.rows:
            share, written = f"{row.seconds / (self.seconds or 1):.0%}", _text.byte_count(row.bytes_written)
            ops = " ".join(dict.fromkeys(row.op_types)) + f" ({row.calls} calls)" * (row.calls > 1)
            cells.append([_text.duration(row.seconds), share, written, ops, " ".join(row.nodes)])
        return cells

    def table(self) -> str:
        """Returns the rows as text."""
        return _text.table(self._cells(), right=3)

    __str__ = table

    def chrome_trace(self) -> dict[str, Any]:
        """Returns the first 200,000 kernel calls in Chrome's trace event format, which Perfetto opens."""
        devices = list(dict.fromkeys(kernel.device for kernel in self._kernels))
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 0, "tid": lane, "name": "thread_name", "args": {"name": device}}
            for lane, device in enumerate(devices)
        ]
        for start, (number, end, size) in self._events:
            kernel = self._kernels[number]
            place = {"ph": "X", "pid": 0, "tid": devices.index(kernel.device)}
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            details = {"nodes": kernel.nodes, "op_types": kernel.op_types, "bytes_written": size}
            events.append(
                {**place, **times, "name": _text.printable(" + ".join(kernel.nodes)), "args": details}
            )
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes `chrome_trace()` as JSON. If that fails, an older file stays whole."""
        _native.replace_file(path, json.dumps(self.chrome_trace()).encode())


def profile(sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Profile:
    """Times each kernel of a plain, fused run: the median one of up to 21, after one that warms up.

    The result has `.rows`, `.seconds`, `.table()`, `.chrome_trace()` and `.save_trace(path)`. A GPU is waited
    for after each kernel, so the sum is above the time of a run that is not watched.
    """
    with Walk(sess, fetches, feed_dict) as walk:
        walk.stepper.profile()
        runs: list[Profile] = []
        deadline = time.monotonic() + _ENOUGH_SECONDS
        while not runs or (len(runs) < _MOST_RUNS and time.monotonic() < deadline):
            runs.append(Profile(*walk.stepper.profile()))
            progress.get()(len(runs), _MOST_RUNS)
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
