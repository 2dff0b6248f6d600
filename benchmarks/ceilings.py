"""Measure the machine's bandwidth and its float32 peak, with the loops in ceilings.c on every core."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from made import command
from processes import BenchmarkError
from race import Array, Ceiling, Loop, seconds_per_step
from report import MIB, cores

# Each core's share of a step. Together the buffers are at least a gibibyte, far more than any cache.
BYTES, OPERATIONS = max(64, -(-1024 // cores())) * MIB, 10**9
# Processors differ in how many streams they read best, and in how many bytes ahead to prefetch.
PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 2048)]
_ALIGNMENT = 64


def bandwidth(bytes_read: int) -> Ceiling:
    """For a step that must read so many bytes."""
    return Ceiling("bandwidth", "B", _reading, BYTES * cores(), bytes_read)


def peak(operations: int) -> Ceiling:
    """For a step of so many multiplications and additions."""
    return Ceiling("float32 peak", "FLOP", _multiplying, OPERATIONS * cores(), operations)


def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path, flags = Path(folder, "ceilings.so"), "-O3 -march=native -ffp-contract=fast -shared -fPIC"
        command(os.environ.get("CC", "cc"), *flags.split(), Path(__file__).with_suffix(".c"), "-o", path)
        return ctypes.CDLL(str(path))


def _on_every_core(work: Callable[[int], float]) -> Loop:
    """A call through ctypes releases the GIL."""
    pool = ThreadPoolExecutor(cores())

    def loop(steps: int) -> Array:
        return np.array(list(pool.map(lambda core: [work(core) for _ in range(steps)][-1], range(cores()))))

    return loop


def _reading() -> Loop:
    add_up = _library().sum
    add_up.argtypes, add_up.restype = [ctypes.c_void_p, *[ctypes.c_size_t] * 3], ctypes.c_uint
    # Pages that were never written would all be one page of zeros.
    buffers = [np.ones((BYTES + _ALIGNMENT) // 4, np.uint32) for _ in range(cores())]

    def read(streams: int, ahead: int, core: int) -> int:
        start = buffers[core].ctypes.data
        return int(add_up(start + -start % _ALIGNMENT, BYTES, streams, ahead))

    loops = [_on_every_core(partial(read, *pattern)) for pattern in PATTERNS]
    if any((loop(1) != BYTES // 4).any() for loop in loops):
        raise BenchmarkError("the loop that measures bandwidth did not read all of its memory")
    return min(loops, key=lambda loop: min(seconds_per_step(loop, 2) for _ in range(3)))


def _multiplying() -> Loop:
    multiply = _library().multiply_add
    multiply.argtypes, multiply.restype = [ctypes.c_size_t, ctypes.c_float, ctypes.c_float], ctypes.c_float
    return _on_every_core(lambda _: multiply(OPERATIONS, 0.5, 1))
