"""What the debugger's stepper costs."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from processes import BenchmarkError, in_fresh_process
from report import Row, duration

SHORT, LONG = 1_000, 10_000
LINEAR = 1.5  # room for noise and caches; a quadratic cost would give 10


def stepper(rounds: int) -> Iterator[Row]:
    """One `advance` along a chain of ops."""
    for device in ("cpu", "wgpu"):
        short, long = in_fresh_process("Hilt", partial(_step_times, device, rounds))
        yield Row(f"{device}, {SHORT} ops", duration(short))
        yield Row(f"{device}, {LONG} ops", duration(long), f"at most {LINEAR} x that", long <= LINEAR * short)


def _step_times(device: str, rounds: int) -> list[float]:
    """The chains take turns, and as many steps each, so that a change in the machine's speed hits both."""
    short, long = _walk(device, SHORT), _walk(device, LONG)
    times = [(statistics.mean(short() for _ in range(LONG // SHORT)), long()) for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def _walk(device: str, ops: int) -> Callable[[], float]:
    import hilt

    with hilt.Graph().as_default() as graph:
        chain = [hilt.placeholder(hilt.float32, [100])]
        for _ in range(ops):
            chain.append(chain[-1] + chain[0])
    session = hilt.Session(graph, device=device)

    def step_time() -> float:
        started = time.perf_counter()
        with hilt.debug.Stepper(session, chain[-1], {chain[0]: [1.0] * 100}) as own:
            result = [own.advance(tensor) for tensor in chain][-1].numpy()
        seconds = time.perf_counter() - started
        if (result != ops + 1).any():
            raise BenchmarkError(f"{ops} steps gave {result[0]}")
        return seconds / ops

    return step_time
