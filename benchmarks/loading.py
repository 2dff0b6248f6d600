"""The time and memory it takes to load a model and run it once, beside onnxruntime."""

import importlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import engines
from processes import in_fresh_process, wait_until_quiet
from race import TOLERANCE, Array, alternate, check_agreement
from report import MIB, Row, duration
from resident import resident
from silero import sample_call

PEER, HILT = "onnxruntime", "hilt"
LAYERS, WIDTH = 6, 2048
# An engine may lay its weights out differently for one row and for many.
BATCHES = (16, 1)
STEADY_RUNS = 5
HELD_ONCE = 1.25  # room for buffers and the graph, far below the 2 of holding the weights twice


class Load(NamedTuple):
    """What one process measured. Memory is counted from just after the engine's import."""

    seconds: float
    peak_bytes: int
    steady_anonymous_bytes: int
    result: Array


Loads = Mapping[str, list[Load]]


def load_silero(rounds: int) -> Iterator[Row]:
    """Loading Silero VAD and running it once."""
    for asset in ("silero_vad", "silero_vad_6_2"):
        call = sample_call(asset)
        yield from rows(asset, measure(call.model, "output", [call.feeds()], rounds))


def compare(name: str, model: Path, output: str, feeds: dict[str, Array], rounds: int) -> Iterator[Row]:
    """The rows for one model."""
    loads = measure(model, output, [feeds], rounds)
    yield from rows(name, loads)
    held, peer = (share / model.stat().st_size for share in _medians(loads, "steady_anonymous_bytes"))
    yield Row(f"{name}, steady memory / file", f"{held:.2f} ({PEER} {peer:.2f})")


def load_large(rounds: int) -> Iterator[Row]:
    """Loading a generated 100 MB model of MatMul and Gemm layers and running it once."""
    random = np.random.default_rng(0)
    weights = {
        f"w{i}": random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for i in range(LAYERS)
    }
    feeds = [{"x0": random.standard_normal((batch, WIDTH), np.float32)} for batch in BATCHES]
    ops = ("MatMul", "Gemm <transB = 1>")
    nodes = [f"h{i} = {ops[i % 2]} (x{i}, w{i}) x{i + 1} = Relu(h{i})" for i in range(LAYERS)]
    text = " ".join([*nodes, f"y = Identity(x{LAYERS})"])
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "large.onnx")
        model.write_bytes(engines.onnx_model(text, {"x0": ("batch", WIDTH)}, weights))
        loads = measure(model, "y", feeds, rounds)

    yield from rows("generated", loads)
    weight_bytes = sum(array.nbytes for array in weights.values())
    held, peer = (share / weight_bytes for share in _medians(loads, "steady_anonymous_bytes"))
    measured = f"{held:.2f} ({PEER} {peer:.2f})"
    yield Row("steady anonymous memory / weights", measured, f"at most {HELD_ONCE}", held <= HELD_ONCE)


def measure(
    model: Path, output: str, feeds: list[dict[str, Array]], rounds: int, tolerance: float = TOLERANCE
) -> Loads:
    """Load and run a model in fresh processes of each engine, and check that their results agree."""
    loads: dict[str, list[Load]] = {PEER: [], HILT: []}
    for engine in alternate(list(loads), rounds):
        loads[engine].append(in_fresh_process(engine, partial(_load, engine, model, output, feeds)))
    # A logit's error follows the largest of them, not its own size.
    scale = max(np.abs(loads[PEER][0].result).max(), 1)
    check_agreement({engine: each[0].result / scale for engine, each in loads.items()}, tolerance)
    return loads


def _medians(loads: Loads, field: str) -> list[float]:
    return [statistics.median(getattr(load, field) for load in loads[engine]) for engine in (HILT, PEER)]


def rows(name: str, loads: Loads) -> Iterator[Row]:
    """Compare the times and the peaks of memory."""
    ours, theirs = _medians(loads, "seconds")
    yield Row(f"{name}, time", duration(ours), f"{PEER} {duration(theirs)}", ours <= theirs)
    ours, theirs = _medians(loads, "peak_bytes")
    yield Row(
        f"{name}, peak memory", f"{ours / MIB:.1f} MiB", f"{PEER} {theirs / MIB:.1f} MiB", ours <= theirs
    )


def _load(engine: str, model: Path, output: str, feeds: list[dict[str, Array]]) -> Load:
    module: Any = importlib.import_module(engine)
    wait_until_quiet()
    before, started = resident(), time.perf_counter()
    session = module.Session(module.load(model)) if engine == HILT else engines.onnxruntime(model)
    (result,) = session.run([output], feeds[0])
    seconds = time.perf_counter() - started
    peak = resident().peak - before.now
    for feed in feeds * STEADY_RUNS:
        session.run([output], feed)
    return Load(seconds, peak, resident().anonymous - before.anonymous, result)
