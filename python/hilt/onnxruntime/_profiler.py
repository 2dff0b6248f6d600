"""A session's runs and kernels, as the Chrome trace that onnxruntime writes."""

from __future__ import annotations

import datetime
import json
import os
import threading
import time
from typing import Any

from hilt import _native
from hilt.onnxruntime._providers import provider_of

# As in onnxruntime. Later events are dropped.
_MOST_EVENTS = 1_000_000


class Profiler:
    """Collects events until `end`. Times are `time.perf_counter`'s."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._start = time.time_ns(), time.perf_counter()
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")[:-3]
        self._path = f"{prefix}_{stamp}.json"
        self._events: list[dict[str, Any]] = []
        self.is_on = True

    def _add(self, category: str, name: str, start: float, end: float, args: dict[str, str]) -> None:
        if self.is_on and len(self._events) < _MOST_EVENTS:
            place = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id(), "ph": "X"}
            times = {"ts": round((start - self._start) * 1e6), "dur": round((end - start) * 1e6)}
            self._events.append({**place, **times, "name": name, "args": args})

    def add_phase(self, name: str, start: float) -> None:
        """Notes work of the whole session, which has lasted from `start` until now."""
        self._add("Session", name, start, time.perf_counter(), {})

    def add_run(
        self,
        start: float,
        kernels: list[tuple[list[tuple[str, str]], str]],
        events: list[tuple[int, float, int]],
    ) -> None:
        """Notes a run that has just ended. A fused kernel is named after all its nodes."""
        self.add_phase("model_run", start)
        begun = start
        for kernel, elapsed, written in events:
            nodes, device = kernels[kernel]
            args = {
                "op_name": "+".join(dict.fromkeys(op_type for _, op_type in nodes)),
                "provider": provider_of(device),
                "output_size": str(written),
            }
            self._add(
                "Node", "+".join(name for name, _ in nodes) + "_kernel_time", begun, start + elapsed, args
            )
            begun = start + elapsed

    def end(self) -> str:
        """Writes the file and returns its path, or `""` if that has been done."""
        if not self.is_on:
            return ""
        _native.replace_file(self._path, json.dumps(self._events).encode())
        self.is_on, self._events = False, []
        return self._path
