"""What Ray adds to a step of Silero VAD, and what a pool of workers gives back."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from processes import in_fresh_process
from race import Array, Loop, alternate, check_agreement, seconds_per_step, steps_per_round
from report import Row, duration
from silero import Call, run_loop, sample_call, stream_loop

MOST_OVER_BARE = 1.3
STREAMS, POOL_STEPS = 1_000, 10
# Rounds of calls are short, and the time of one depends on which cores its threads wake on.
ROUNDS_FACTOR = 5

EMPTY, BARE, LOCAL = "Ray actor call, empty", "Ray actor call, a frame", "one local process"
ONE_BY_ONE = "one local process, one by one"


def remote_step(rounds: int) -> Iterator[Row]:
    """One frame through Silero VAD in a Ray actor, beside an actor that does no work."""
    times = in_fresh_process("Ray", partial(_step_times, rounds * ROUNDS_FACTOR))
    empty, bare = times.pop(EMPTY), times.pop(BARE)
    yield Row(EMPTY, duration(empty))
    yield Row(BARE, duration(bare))
    for name, seconds in times.items():
        measured = f"{duration(seconds)}, {seconds / empty:.2f} x empty"
        target = f"{seconds / bare:.2f} x frame, at most {MOST_OVER_BARE}"
        yield Row(name, measured, target, seconds <= MOST_OVER_BARE * bare)


def pool(rounds: int) -> Iterator[Row]:
    """1,000 streams of Silero VAD in a pool of Ray actors, beside a batch and a loop in one process."""
    times = in_fresh_process("Ray", partial(_pool_times, rounds))
    for name, seconds in times.items():
        ratio = "" if name == LOCAL else f"{times[LOCAL] / seconds:.2f} x local"
        yield Row(name, f"{STREAMS / seconds:,.0f} frames a second", ratio)


class _Bare:
    """An actor that does no work."""

    def __init__(self) -> None:
        self._probability = np.zeros((1, 1), np.float32)

    def empty(self) -> None:
        pass

    def step(self, frame: Array) -> Array:
        return self._probability


def _medians(loops: dict[str, Loop], steps: Callable[[Loop], int], rounds: int) -> dict[str, float]:
    counts = {name: steps(loop) for name, loop in loops.items()}
    times: dict[str, list[float]] = {name: [] for name in loops}
    for name in alternate(list(loops), rounds):
        times[name].append(seconds_per_step(loops[name], counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _step_times(rounds: int) -> dict[str, float]:
    from local_ray import local_ray

    with local_ray():
        import ray

        import hilt.ray

        call, actor = sample_call(), ray.remote(_Bare).remote()
        session = hilt.ray.Session(call.model)
        loops = {
            "Hilt stream.step": stream_loop(call, session),
            "Hilt keep": run_loop(call, session, ["output", hilt.keep("stateN")], call.rate),
        }
        local = stream_loop(call, hilt.Session(hilt.load(call.model)))
        check_agreement({name: loop(100) for name, loop in {LOCAL: local, **loops}.items()})
        empty, step = getattr(actor, "empty"), getattr(actor, "step")  # noqa: B009
        loops[EMPTY] = lambda steps: np.array([ray.get(empty.remote()) for _ in range(steps)])
        loops[BARE] = lambda steps: np.array([ray.get(step.remote(x)).item() for x in call.audio(steps)])
        return _medians(loops, steps_per_round, rounds)


def _pool_times(rounds: int) -> dict[str, float]:
    from local_ray import local_ray

    with local_ray(), ExitStack() as stack:
        import hilt.ray

        call = sample_call()
        session = hilt.Session(hilt.load(call.model))
        batched, alone = ([call.stream(session) for _ in range(STREAMS)] for _ in range(2))
        loops = {
            LOCAL: _many_loop(call, batched, session.step_many),
            ONE_BY_ONE: _many_loop(call, alone, lambda feeds: {it: it.step(feeds[it]) for it in feeds}),
        }
        initial = {"state": call.zeros, "sr": call.rate}
        for name, workers in {"pool, one worker": 1, "pool, two workers": 2}.items():
            streams_pool = hilt.ray.StreamPool(
                call.model, "output", {"state": "stateN"}, initial, workers=workers
            )
            loops[name] = _many_loop(call, range(STREAMS), stack.enter_context(streams_pool).step_many)
        check_agreement({name: loop(3) for name, loop in loops.items()})
        return _medians(loops, lambda _: POOL_STEPS, rounds)


def _many_loop(
    call: Call, keys: Sequence[Any], step_many: Callable[[dict[Any, Any]], dict[Any, Array]]
) -> Loop:
    """Steps every stream, each at its own place in the recording. The streams go on from round to round."""
    frames = list(call.frames)

    def loop(steps: int) -> Array:
        probabilities = []
        for step in range(steps):
            # Views, as pickle would send an array that two streams share only once.
            feeds = {key: {"input": frames[(at + step) % len(frames)].view()} for at, key in enumerate(keys)}
            probabilities.append([probability.item() for probability in step_many(feeds).values()])
        return np.array(probabilities, np.float32)

    return loop
