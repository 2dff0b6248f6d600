"""Whether costs grow in step with a graph's nodes and a session's handles."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

from processes import BenchmarkError, in_fresh_process
from report import Row, duration

LINEAR = 15  # room for noise and caches; a quadratic cost would give 100


def _graph(nodes: int) -> float:
    import hilt

    started = time.perf_counter()
    with hilt.Graph().as_default() as graph:
        x = y = hilt.placeholder(hilt.float32, [4])
        for _ in range(nodes):
            y = y + x
    with hilt.Session(graph) as session:
        result = session.run(y, {x: [1] * 4})
    del graph, session, x, y
    gc.collect()
    if (result != nodes + 1).any():
        raise BenchmarkError(f"{nodes} additions gave {result[0]}")
    return time.perf_counter() - started


def _handles(count: int) -> float:
    import hilt

    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, [])
        kept = hilt.keep(x + 1)
    session, started = hilt.Session(graph), time.perf_counter()
    handles = [session.run(kept, {x: 0})]
    for _ in range(count - 1):
        handles.append(session.run(kept, {x: handles[-1]}))
    if (handles[-1].numpy(), session.stats().live_handles) != (count, count):
        raise BenchmarkError(f"{count} handles are not all there")
    del handles
    return time.perf_counter() - started


def _rows(what: str, measure: Callable[[int], float], few: int) -> Iterator[Row]:
    short, long = (
        min(in_fresh_process("Hilt", partial(measure, size)) for _ in range(2)) for size in (few, 10 * few)
    )
    yield Row(f"{few:,} {what}", duration(short))
    yield Row(f"{10 * few:,} {what}", duration(long), f"at most {LINEAR} x that", long <= LINEAR * short)


def scaling(rounds: int) -> Iterator[Row]:
    """Building, planning, running and dropping a long chain; making and dropping many handles."""
    yield from _rows("nodes", _graph, 20_000)
    yield from _rows("handles", _handles, 100_000)
