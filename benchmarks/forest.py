"""A random forest of 500 trees, as skl2onnx exports it by default: with a dict for each row."""

from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import engines
from made import made
from race import Array, Loop, Workload

TRAINED, SCORED = 2_000, 10_000


def _samples() -> tuple[Array, Array]:
    from sklearn.datasets import make_classification

    features, classes = make_classification(
        TRAINED + SCORED, 30, n_informative=15, n_classes=3, random_state=0
    )
    return features.astype(np.float32), classes


def _train(path: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    features, classes = _samples()
    forest = RandomForestClassifier(500, random_state=0, n_jobs=-1).fit(features[:TRAINED], classes[:TRAINED])
    path.write_bytes(to_onnx(forest, features[:1]).SerializeToString())


def _predict(engine: str, model: Path, rows: int) -> Loop:
    if engine == "Hilt":
        import hilt

        graph = hilt.load(model)
        run = partial(hilt.Session(graph).run, list(graph.outputs))
    else:
        run = partial(engines.onnxruntime(model, 1 if "one thread" in engine else 0).run, None)
    # Each step has other rows, or the processor would learn their paths.
    feeds = [{"X": part} for part in np.split(_samples()[0][TRAINED:], SCORED // rows)]

    def loop(steps: int) -> Array:
        for feed in islice(cycle(feeds), steps):
            _, probabilities = run(feed)
        return np.array([list(row.values()) for row in probabilities], np.float32)

    return loop


def _race(rows: int) -> Workload:
    setup = partial(_predict, model=made("forest.onnx", _train), rows=rows)
    peers = {peer: partial(setup, peer) for peer in ("onnxruntime", "onnxruntime, one thread")}
    return Workload(1.2, peers, {"Hilt": partial(setup, "Hilt")})


def one_row() -> Workload:
    """A forest of 500 trees on one row."""
    return _race(1)


def many_rows() -> Workload:
    """The same on 10,000 rows."""
    return _race(SCORED)
