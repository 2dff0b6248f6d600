"""Time Hilt and its peers on one workload: own processes, checked results, alternating rounds, medians."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from processes import BenchmarkError, Worker
from report import Row, duration

T = TypeVar("T")
Array = NDArray[Any]
# Takes n steps from the initial state and returns their result. Each contender writes its own loop, as
# a call through the harness would be a visible part of a step of one microsecond.
Loop = Callable[[int], Array]
Contender = Callable[[], Loop]

ROUND_SECONDS = 0.15
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Rewound:
    """A loop whose way back to the initial state is no part of the job, and so is not timed."""

    rewind: Callable[[], None]
    steps: Loop

    def __call__(self, steps: int) -> Array:
        self.rewind()
        return self.steps(steps)


class Ceiling(NamedTuple):
    """A limit of the machine: a loop that reaches it, the work in its step, and that in a step of the job."""

    name: str
    unit: str
    probe: Contender
    probe_work: int
    work: int

    def row(self, probe_seconds: float, seconds: float) -> Row:
        """Give the share of the limit that is used by a job's step of `seconds`."""
        limit, rate = self.probe_work / probe_seconds / 1e9, self.work / seconds / 1e9
        measured = f"{rate / limit:.0%}: {rate:.1f} of {limit:.1f} G{self.unit}/s"
        return Row(f"share of {self.name}", measured, f"{self.work / 1e9:.3g} G{self.unit} a step")


@dataclass(frozen=True)
class Workload:
    """One job, the engines that do it, and the ratio that Hilt should reach."""

    target: float
    peers: Mapping[str, Contender]
    hilt: Mapping[str, Contender]
    checked_steps: int = 3
    tolerance: float = TOLERANCE
    # Programs that time a round themselves, and give no result to check.
    timed_peers: Mapping[str, Callable[[], float]] = field(default_factory=dict)
    # Timed and checked, but no part of the ratio.
    references: Mapping[str, Contender] = field(default_factory=dict)
    ceiling: Ceiling | None = None


def race(workload: Workload, rounds: int) -> Iterator[Row]:
    """Yield each peer's time, then each of Hilt's times with its ratio to the fastest peer."""
    times = _times(workload, rounds)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    peers = [*workload.peers, *workload.timed_peers]
    fastest = min(peers, key=medians.__getitem__)
    for name in [*workload.references, *peers, *workload.hilt]:
        measured = f"{duration(medians[name])} ({duration(min(times[name]))} to {duration(max(times[name]))})"
        if name not in workload.hilt:
            yield Row(name, measured, "fastest peer" if name == fastest else "")
            continue
        ratio = medians[fastest] / medians[name]
        yield Row(name, measured, f"ratio {ratio:.2f}, target {workload.target}", ratio >= workload.target)
        if ceiling := workload.ceiling:
            yield ceiling.row(medians[ceiling.name], medians[name])


def _times(workload: Workload, rounds: int) -> dict[str, list[float]]:
    """The ceiling's probe takes its turn in each round, so that it meets the same machine as the others."""
    with ExitStack() as stack:
        contenders = {**workload.peers, **workload.references, **workload.hilt}
        workers = [stack.enter_context(Worker(name, setup)) for name, setup in contenders.items()]
        check_agreement(
            {worker.name: worker.apply(_result, workload.checked_steps) for worker in workers},
            workload.tolerance,
        )
        if ceiling := workload.ceiling:
            workers.append(stack.enter_context(Worker(ceiling.name, ceiling.probe)))
        timers = dict(workload.timed_peers)
        for worker in workers:
            timers[worker.name] = partial(worker.apply, seconds_per_step, worker.apply(steps_per_round))
        times: dict[str, list[float]] = {name: [] for name in timers}
        for name in alternate(list(timers), rounds):
            times[name].append(timers[name]())
    return times


def alternate(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Yield each contender once a round, reversing the order each time so that drift favours none."""
    for index in range(rounds):
        yield from reversed(contenders) if index % 2 else contenders


def check_agreement(results: Mapping[str, Array], tolerance: float = TOLERANCE) -> None:
    """Raise unless every result is float32 and close to the first."""
    reference, expected = next(iter(results.items()))
    for name, actual in results.items():
        if actual.dtype != np.float32 or actual.shape != expected.shape:
            raise BenchmarkError(f"{name} gave {actual.dtype} {actual.shape}, not float32 {expected.shape}")
        if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance):
            raise BenchmarkError(f"{name} and {reference} differ by {np.abs(actual - expected).max():.3g}")


def median_times(loops: Sequence[Loop], rounds: int, steps: int | None = None) -> list[float]:
    """Time a step of each loop here, by turns. By default, `steps` is as many as fill a round."""
    sized: list[tuple[Loop, int, list[float]]] = [
        (loop, steps or steps_per_round(loop), []) for loop in loops
    ]
    for loop, count, times in alternate(sized, rounds):
        times.append(seconds_per_step(loop, count))
    return [statistics.median(times) for _, _, times in sized]


def steps_per_round(loop: Loop) -> int:
    """Warm a loop up, and return how many of its steps fill a round."""
    steps = 1
    while (seconds := seconds_per_step(loop, steps)) * steps < ROUND_SECONDS / 4:
        steps *= 4
    return max(1, round(ROUND_SECONDS / seconds))


def seconds_per_step(loop: Loop, steps: int) -> float:
    """Time one round."""
    loop(max(1, steps // 10))  # the wait since the last round left threads asleep and caches cold
    if isinstance(loop, Rewound):
        loop.rewind()
        loop = loop.steps
    started = time.perf_counter()
    loop(steps)
    return (time.perf_counter() - started) / steps


def _result(loop: Loop, steps: int) -> Array:
    return loop(steps)
