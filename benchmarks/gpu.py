"""Measure Hilt on a GPU beside eager PyTorch, by the method of `run.py`. Inputs start on the device."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from processes import BenchmarkError, prepare_environment
from race import Array, Loop, Workload, race
from report import machine

ROUNDS = 7
# Takes an engine's module of ops, the state and the inputs, and returns the next state.
Step = Callable[..., Any]
LAYERS, WIDTH = 20, 256


def arrays(*shapes: tuple[int, ...]) -> list[Array]:
    """Return the same random arrays in every process, scaled so that products stay near 1."""
    random = np.random.default_rng(0)
    return [
        random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5 if len(shape) > 1 else 1)
        for shape in shapes
    ]


def _hilt(device: str, step: Step, shapes: list[tuple[int, ...]], feeds_back: bool) -> Loop:
    import hilt

    with hilt.Graph().as_default() as graph:
        inputs = [hilt.placeholder(hilt.float32, shape) for shape in shapes]
        output = step(hilt, *inputs)
        corner = hilt.reshape(output, [-1])[:WIDTH]
    sess = hilt.Session(graph, device=device)
    first, *others = map(sess.put, arrays(*shapes))
    call = sess.make_callable(hilt.keep(output), inputs)

    def loop(steps: int) -> Array:
        state = first
        for _ in range(steps):
            state = call(state if feeds_back else first, *others)
        # Reading a little of the result waits for all of the work.
        return np.asarray(sess.run(corner, {output: state}))

    return loop


def _torch(device: str, step: Step, shapes: list[tuple[int, ...]], feeds_back: bool) -> Loop:
    import torch

    torch.set_float32_matmul_precision("highest")
    first, *others = (torch.from_numpy(array).to(device) for array in arrays(*shapes))

    def loop(steps: int) -> Array:
        state = first
        with torch.inference_mode():
            for _ in range(steps):
                state = step(torch, state if feeds_back else first, *others)
        return np.asarray(state.reshape(-1)[:WIDTH].cpu())

    return loop


def _copy(device: str, shapes: list[tuple[int, ...]]) -> Loop:
    """Move as many bytes as the chain must: two arrays read and one written."""
    import torch

    expected = _torch(device, _chain, shapes, feeds_back=False)(1)
    source, target = (torch.zeros(shapes[0][0] * 3 // 2, device=device) for _ in range(2))

    def loop(steps: int) -> Array:
        for _ in range(steps):
            target.copy_(source)
        return np.asarray(expected + float(target[0]), np.float32)

    return loop


def _chain(ops: Any, a: Any, b: Any) -> Any:
    return ops.tanh(a * b + a) * ops.sigmoid(b) - a


def _product(ops: Any, a: Any, b: Any) -> Any:
    return a @ b


def _recurrence(ops: Any, state: Any, bias: Any, *weights: Any) -> Any:
    for matrix in weights:
        state = ops.tanh(state @ matrix + bias) * 0.5 + bias
    return state


def workloads(device: str, peer: str, scale: int) -> dict[str, Workload]:
    """Return each workload under its description."""

    def workload(
        target: float, step: Step, shapes: list[tuple[int, ...]], feeds_back: bool = False, **more: Any
    ) -> Workload:
        peers = {"PyTorch": partial(_torch, peer, step, shapes, feeds_back), **more}
        return Workload(target, peers, {"Hilt": partial(_hilt, device, step, shapes, feeds_back)})

    vectors: list[tuple[int, ...]] = [(4 * scale**2,)] * 2
    recurrent: list[tuple[int, ...]] = [(1, WIDTH), (WIDTH,), *[(WIDTH, WIDTH)] * LAYERS]
    return {
        f"tanh(a*b + a) * sigmoid(b) - a, {vectors[0][0]:,} floats": workload(
            0.8, _chain, vectors, copy=partial(_copy, peer, vectors)
        ),
        f"matmul, {scale} x {scale}; PyTorch calls cuBLAS": workload(0.95, _product, [(scale, scale)] * 2),
        f"a step of {5 * LAYERS} ops on a state of {WIDTH} floats": workload(
            2, _recurrence, recurrent, feeds_back=True
        ),
    }


def main() -> int:
    """Run every workload, and return the exit status: 1 if one failed or results disagreed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="Hilt's device, such as cuda or wgpu")
    parser.add_argument(
        "--peer", default="cuda", help="PyTorch's name for the same GPU (default: %(default)s)"
    )
    parser.add_argument("--scale", type=int, default=4096, help="a matrix's side (default: %(default)s)")
    arguments = parser.parse_args()
    prepare_environment()
    print(f"{machine()}\nMedians of {ROUNDS} rounds")
    status = 0
    for title, workload in workloads(arguments.device, arguments.peer, arguments.scale).items():
        print(f"\n{title}", flush=True)
        try:
            print(*race(workload, ROUNDS), sep="\n", flush=True)
        except BenchmarkError as error:
            print(f"  FAILED: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
