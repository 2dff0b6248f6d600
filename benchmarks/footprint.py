"""What a running session costs: feeding handles, long runs, idle streams and slow streams."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import handle_step
from processes import BenchmarkError, in_fresh_process, wait_until_quiet
from race import Array, Contender, Loop, median_times
from report import KIB, MIB, Row, duration
from resident import resident
from silero import Call, sample_call

FEED_SIZES = {"4 B": 4, "256 MiB": 256 * MIB}
SAME_TIME = 1.25  # room for noise; one copy of the large tensor would take thousands of times as long
LONG_RUN_STEPS = 1_000_000
FLAT_BYTES = MIB  # about a byte a step, so any allocation leaked at every step exceeds it
IDLE_STREAMS = 10_000  # enough to outgrow the free memory that loading left in the allocator
IDLE_STREAM_BYTES = 8 * KIB
SLOW_STEPS_PER_SECOND, SLOW_SECONDS, SLOW_CPU_SHARE = 6, 5, 0.05


def handle_feed(rounds: int) -> Iterator[Row]:
    """Feeding a small and a large handle to a run that reads one element."""
    (small, large), moved = in_fresh_process("Hilt", partial(_feed_times, rounds))
    small_name, large_name = FEED_SIZES
    yield Row(small_name, duration(small))
    yield Row(large_name, duration(large), f"at most {SAME_TIME} x {small_name}", large <= SAME_TIME * small)
    yield Row("bytes moved", str(moved), "0", moved == 0)


def long_run(rounds: int) -> Iterator[Row]:
    """Growth of resident memory over a million steps."""
    ways: dict[str, Contender] = {"keep": partial(handle_step.hilt_loop, "keep"), "stream.step": _stream_loop}
    for name, setup in ways.items():
        growth = in_fresh_process(f"Hilt {name}", partial(_growth, setup))
        target = f"under {FLAT_BYTES // KIB} KiB"
        yield Row(f"Hilt {name}", f"{growth / KIB:+.0f} KiB", target, growth < FLAT_BYTES)


def idle_stream(rounds: int) -> Iterator[Row]:
    """Resident memory of a Silero stream between steps."""
    size = in_fresh_process("Hilt", partial(_idle_stream_bytes, sample_call()))
    target = f"under {IDLE_STREAM_BYTES // KIB} KiB"
    yield Row(f"each of {IDLE_STREAMS} streams", f"{size / KIB:.2f} KiB", target, size < IDLE_STREAM_BYTES)


def slow_stream(rounds: int) -> Iterator[Row]:
    """CPU time of a Silero stream that mostly waits."""
    share = in_fresh_process("Hilt", partial(_cpu_share, sample_call()))
    label = f"{SLOW_STEPS_PER_SECOND} steps a second"
    yield Row(label, f"{share:.2%} of a core", f"under {SLOW_CPU_SHARE:.0%}", share < SLOW_CPU_SHARE)


def _feed_times(rounds: int) -> tuple[list[float], int]:
    import hilt

    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, [None])
        fetch = hilt.keep(x[:1] + 1)
    session = hilt.Session(graph)
    last: list[Any] = [None]

    def loop(handle: Any, steps: int) -> Array:
        for _ in range(steps):
            last[0] = session.run(fetch, {x: handle})
        return np.empty(0)  # reading the result here would move bytes

    def bytes_moved() -> int:
        stats = session.stats()
        return int(stats.bytes_to_device + stats.bytes_to_host + stats.bytes_between_devices)

    arrays = (np.ones(size // np.float32().nbytes, np.float32) for size in FEED_SIZES.values())
    loops = [partial(loop, session.put(array)) for array in arrays]
    before = bytes_moved()
    times = median_times(loops, rounds)
    moved = bytes_moved() - before
    if (result := last[0].numpy().tolist()) != [2]:
        raise BenchmarkError(f"1 + 1 gave {result}")
    return times, moved


def _stream_loop() -> Loop:
    import hilt

    initial = handle_step.INITIAL
    with hilt.Graph().as_default() as graph:
        x, increment = (hilt.placeholder(hilt.float32, initial.shape) for _ in range(2))
        y = x + increment
    stream = hilt.Session(graph).stream(y, state={x: y}, initial={x: initial})
    feeds = {increment: np.ones_like(initial)}

    def loop(steps: int) -> Array:
        stream.reset()
        for _ in range(steps):
            result = stream.step(feeds)
        return np.asarray(result)

    return loop


def _growth(setup: Contender) -> int:
    loop = setup()
    loop(LONG_RUN_STEPS // 100)
    before = resident().now
    result = loop(LONG_RUN_STEPS)
    if not np.array_equal(result, handle_step.INITIAL + LONG_RUN_STEPS):
        raise BenchmarkError(f"{LONG_RUN_STEPS} steps gave {result}")
    return resident().now - before


def _idle_stream_bytes(call: Call) -> float:
    import hilt

    session = hilt.Session(hilt.load(call.model))

    def used_stream(frame: Array) -> Any:
        stream = call.stream(session)
        # A stream may hold more once it has stepped, such as the buffer that its state alternates with.
        for _ in range(3):
            stream.step({"input": frame})
        return stream

    streams = [used_stream(call.frames[0])]  # the first pays for the plan and the packed weights
    before = resident().now
    streams.extend(map(used_stream, call.audio(IDLE_STREAMS)))
    return (resident().now - before) / IDLE_STREAMS


def _cpu_share(call: Call) -> float:
    import hilt

    wait_until_quiet()  # numpy's own threads spin for a moment after it is imported
    session = hilt.Session(hilt.load(call.model))
    stream = call.stream(session)
    stream.step({"input": call.frames[0]})
    used, started = time.process_time(), time.perf_counter()
    for frame in call.audio(SLOW_STEPS_PER_SECOND * SLOW_SECONDS):
        stream.step({"input": frame})
        time.sleep(1 / SLOW_STEPS_PER_SECOND)
    return (time.process_time() - used) / (time.perf_counter() - started)
