"""What the debugger's stepper costs."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

from processes import BenchmarkError, in_fresh_process
from report import Row, duration

SHORT, LONG = 1_000, 10_000
LINEAR = 1.5  # room for noise and caches; a quadratic cost would give 10


def stepper(rounds: int) -> Iterator[Row]:
    """One `advance` along a chain of ops."""
    for device in ("cpu", "wgpu"):
        short, long = (
            in_fresh_process("Hilt", partial(_step_time, device, ops, rounds)) for ops in (SHORT, LONG)
        )
        yield Row(f"{device}, {SHORT} ops", duration(short))
        yield Row(f"{device}, {LONG} ops", duration(long), f"at most {LINEAR} x that", long <= LINEAR * short)


def _step_time(device: str, ops: int, rounds: int) -> float:
    import hilt

    with hilt.Graph().as_default() as graph:
        chain = [hilt.placeholder(hilt.float32, [100])]
        for _ in range(ops):
            chain.append(chain[-1] + chain[0])
    session, times = hilt.Session(graph, device=device), []
    for _ in range(rounds):
        started = time.perf_counter()
        with hilt.debug.Stepper(session, chain[-1], {chain[0]: [1.0] * 100}) as own:
            result = [own.advance(tensor) for tensor in chain][-1].numpy()
        times.append((time.perf_counter() - started) / ops)
        if (result != ops + 1).any():
            raise BenchmarkError(f"{ops} steps gave {result[0]}")
    return statistics.median(times)
