"""What stepping streams together costs: for a lone stream, under asyncio, and as calls come and go."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from decoder_files import for_hilt, page
from decoders import SEEN
from footprint import FLAT_BYTES
from many import READY_FRAMES, Callers, stacked
from processes import in_fresh_process
from race import Array, Rewound, check_agreement, median_times
from report import KIB, Row, duration
from resident import resident
from silero import Call, sample_call, stream_loop
from users import Chats

LONE_COST = 1.1

TASKS, ASYNC_SHARE = 500, 0.6
TASK_FRAMES = 64  # in a round; enough that starting the tasks is a small part of it
SCHEDULE_SECONDS, SCHEDULE_WARM_UP_SECONDS = 5, 1

HOUR_FRAMES = 112_500
WARM_UP_FRAMES = HOUR_FRAMES // 10
# Each line is in a call for 2 to 60 seconds, and then free for up to 40. About 29 are busy at a time.
LINES, CALL_FRAMES, PAUSE_FRAMES = 48, (62, 1875), (1, 1250)


def lone_stream(rounds: int) -> Iterator[Row]:
    """`step_many` of one stream, beside `step`."""
    jobs = {
        "Silero": partial(_lone_frame_times, sample_call(), rounds),
        "SmolLM2": partial(_lone_token_times, for_hilt(32), page(), rounds),
    }
    for name, job in jobs.items():
        step, step_many = in_fresh_process(name, job)
        yield Row(f"{name}, step", duration(step))
        measured = f"{duration(step_many)}, {step_many / step:.2f} x step"
        yield Row(f"{name}, step_many", measured, f"at most {LONE_COST} x", step_many <= LONE_COST * step)


def tasks(rounds: int) -> Iterator[Row]:
    """500 asyncio tasks that each step a Silero stream: their rate, and a frame's delay at half of it."""
    call = sample_call()
    together, awaited = in_fresh_process("Hilt", partial(_round_times, call, rounds))
    share = together / awaited
    yield Row("step_many", f"{TASKS / together:,.0f} frames a second")
    measured = f"{TASKS / awaited:,.0f} frames a second, {share:.0%}"
    yield Row("step_async", measured, f"at least {ASYNC_SHARE:.0%}", share >= ASYNC_SHARE)
    delays = in_fresh_process("Hilt", partial(_delays, call, period=2 * awaited))
    for name, (median, tail) in delays.items():
        yield Row(name, f"median {duration(median)}, 99% {duration(tail)}")


def churn(_rounds: int) -> Iterator[Row]:
    """An hour's worth of Silero calls that come and go: resident memory, and plans."""
    hour = in_fresh_process("Hilt", partial(_hour, sample_call()))
    yield Row(f"{hour.calls:,} calls, {hour.frames:,} frames", duration(hour.seconds))
    growth, target = f"{hour.growth / KIB:+.0f} KiB", f"under {FLAT_BYTES // KIB} KiB"
    yield Row("growth after the first tenth", growth, target, hour.growth < FLAT_BYTES)
    yield Row(f"new plans for 1 to {LINES} streams", str(hour.new_plans), "0", hour.new_plans == 0)


def _lone_frame_times(call: Call, rounds: int) -> list[float]:
    import hilt

    session = hilt.Session(hilt.load(call.model))
    stream, step = call.stream(session), stream_loop(call, session)

    def step_many(steps: int) -> Array:
        stream.reset()
        frames = call.audio(steps)
        return np.array([session.step_many({stream: {"input": own}})[stream].item() for own in frames], "f")

    check_agreement({"step": step(len(call.frames)), "step_many": step_many(len(call.frames))})
    return median_times([step, step_many], rounds)


def _lone_token_times(model: Path, text: Array, rounds: int) -> list[float]:
    chat = Chats(model, text[None], [SEEN])
    step, step_many = chat.one_by_one(), chat.together()
    check_agreement({"step": step(2), "step_many": step_many(2)})
    return median_times([step, step_many], rounds)


def _own_feeds(callers: Callers, stream: Any, steps: int) -> Iterator[dict[str, Array]]:
    return islice(cycle(feeds[stream] for feeds in callers.feeds), steps)


def _round_times(call: Call, rounds: int) -> list[float]:
    callers = Callers(call, TASKS)

    async def caller(stream: Any, steps: int) -> Array:
        for feeds in _own_feeds(callers, stream, steps):
            probability: Array = await stream.step_async(feeds)
        return probability

    async def everyone(steps: int) -> list[Array]:
        return await asyncio.gather(*(caller(stream, steps) for stream in callers.streams))

    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete
        together = Rewound(callers.reset, callers.step_together)
        awaited = Rewound(callers.reset, lambda steps: stacked(run(everyone(steps))))
        check_agreement({"step_many": together(READY_FRAMES), "step_async": awaited(READY_FRAMES)})
        return median_times([together, awaited], rounds, TASK_FRAMES)


def _delays(call: Call, period: float) -> dict[str, list[float]]:
    """Each stream has a frame due once a period. A late frame puts off none of the times that follow."""
    callers = Callers(call, TASKS)
    steps, unmeasured = (int(seconds / period) for seconds in (SCHEDULE_SECONDS, SCHEDULE_WARM_UP_SECONDS))

    async def caller(stream: Any, step: Callable[[Any], Awaitable[object]], first_due: float) -> list[float]:
        delays = []
        for index, feeds in enumerate(_own_feeds(callers, stream, unmeasured + steps)):
            due = first_due + index * period
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            await step(feeds)
            delays.append(time.perf_counter() - due)
        return delays[unmeasured:]

    async def nothing(_feeds: object) -> None:
        pass

    async def percentiles(stepping: bool) -> list[float]:
        start = time.perf_counter()
        everyone = (
            caller(stream, stream.step_async if stepping else nothing, start + period * index / TASKS)
            for index, stream in enumerate(callers.streams)
        )
        return list(np.percentile(await asyncio.gather(*everyone), [50, 99]))

    return {
        "a frame's delay at half that rate": asyncio.run(percentiles(stepping=True)),
        "of asyncio's timers alone": asyncio.run(percentiles(stepping=False)),
    }


class _Hour(NamedTuple):
    calls: int
    frames: int
    seconds: float
    growth: int
    new_plans: int


class _Exchange:
    """Lines on which calls start and end at random. A call is a new stream, which is dropped at its end."""

    def __init__(self, call: Call) -> None:
        import hilt

        self.call, self.session = call, hilt.Session(hilt.load(call.model))
        self.feeds = [{"input": frame} for frame in call.frames]
        self.random, self.now, self.calls, self.frames = random.Random(0), 0, 0, 0
        # For each busy line, its stream and when that started.
        self.busy: dict[int, tuple[Any, int]] = {}
        self.changes = defaultdict(list, {0: list(range(LINES))})

    def run_until(self, end: int) -> None:
        while self.now < end:
            for line in self.changes.pop(self.now, []):
                self._change(line)
            self._step()

    def hang_up(self) -> Iterator[tuple[Array, int]]:
        """End one call after each step, and yield its last result and its number of frames."""
        while self.busy:
            results = self._step()
            _, (stream, started) = self.busy.popitem()
            yield results[stream], self.now - started

    def _change(self, line: int) -> None:
        if self.busy.pop(line, None):
            lasts = self.random.randint(*PAUSE_FRAMES)
        else:
            lasts = self.random.randint(*CALL_FRAMES)
            self.busy[line] = self.call.stream(self.session), self.now
            self.calls += 1
        self.changes[self.now + lasts].append(line)

    def _step(self) -> dict[Any, Array]:
        feeds, now = self.feeds, self.now
        self.now, self.frames = now + 1, self.frames + len(self.busy)
        each = {stream: feeds[(now - started) % len(feeds)] for stream, started in self.busy.values()}
        return self.session.step_many(each)


def _hour(call: Call) -> _Hour:
    exchange, started = _Exchange(call), time.perf_counter()
    exchange.run_until(1)
    plans = exchange.session.stats().plans_built
    exchange.run_until(WARM_UP_FRAMES)
    before = resident().now
    exchange.run_until(HOUR_FRAMES)
    growth, seconds = resident().now - before, time.perf_counter() - started
    last_results, lengths = zip(*exchange.hang_up(), strict=True)
    new_plans = exchange.session.stats().plans_built - plans
    alone = stream_loop(call, exchange.session)(max(lengths))
    check_agreement({"step": alone[np.array(lengths) - 1], "step_many": stacked(last_results).ravel()})
    return _Hour(exchange.calls, exchange.frames, seconds, growth, new_plans)
