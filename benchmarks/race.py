"""Time Hilt and its peers on one workload: own processes, checked results, alternating rounds, medians."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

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
class Workload:
    """One job, the engines that do it, and the ratio that Hilt should reach."""

    target: float
    peers: Mapping[str, Contender]
    hilt: Mapping[str, Contender]
    checked_steps: int = 3
    tolerance: float = TOLERANCE


def race(workload: Workload, rounds: int) -> Iterator[Row]:
    """Yield each peer's time, then each of Hilt's times with its ratio to the fastest peer."""
    with ExitStack() as stack:
        contenders = {**workload.peers, **workload.hilt}
        workers = [stack.enter_context(Worker(name, setup)) for name, setup in contenders.items()]
        check_agreement(
            {worker.name: worker.apply(_result, workload.checked_steps) for worker in workers},
            workload.tolerance,
        )
        steps = {worker: worker.apply(steps_per_round) for worker in workers}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for worker in alternate(workers, rounds):
            times[worker.name].append(worker.apply(seconds_per_step, steps[worker]))

    medians = {name: statistics.median(samples) for name, samples in times.items()}
    fastest = min(workload.peers, key=medians.__getitem__)
    for name, samples in times.items():
        measured = f"{duration(medians[name])} ({duration(min(samples))} to {duration(max(samples))})"
        if name in workload.peers:
            yield Row(name, measured, "fastest peer" if name == fastest else "")
        else:
            ratio = medians[fastest] / medians[name]
            yield Row(
                name, measured, f"ratio {ratio:.2f}, target {workload.target}", ratio >= workload.target
            )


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


def steps_per_round(loop: Loop) -> int:
    """Warm a loop up, and return how many of its steps fill a round."""
    steps = 1
    while (seconds := seconds_per_step(loop, steps)) * steps < ROUND_SECONDS / 4:
        steps *= 4
    return max(1, round(ROUND_SECONDS / seconds))


def seconds_per_step(loop: Loop, steps: int) -> float:
    """Time one round."""
    loop(max(1, steps // 10))  # the wait since the last round left threads asleep and caches cold
    started = time.perf_counter()
    loop(steps)
    return (time.perf_counter() - started) / steps


def _result(loop: Loop, steps: int) -> Array:
    return loop(steps)
