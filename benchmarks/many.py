"""The workload of many calls at once: one frame of each through Silero VAD."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

import ceilings
import engines
from race import Array, Contender, Loop, Rewound, Workload
from silero import Call, sample_call

CALLS = 256
# So many frames of each call are made ready before the timing, and then repeat.
READY_FRAMES = 16
# The weights of each product at 16 kHz, and at how many positions of a frame it applies them.
_PRODUCTS = {
    "spectrum": (258 * 256, 4),
    "encoder 0": (128 * 129 * 3, 4),
    "encoder 1": (64 * 128 * 3, 2),
    "encoder 2": (64 * 64 * 3, 1),
    "encoder 3": (128 * 64 * 3, 1),
    "LSTM": (2 * 512 * 128, 1),
    "decoder": (128, 1),
}

# What `step_many` takes: each stream's feeds.
Feeds = dict[Any, dict[str, Array]]


def many() -> Workload:
    """Silero VAD 6.3, one frame for each of 256 calls."""
    call = sample_call()
    peers: dict[str, Contender] = {
        "onnxruntime, one batch": partial(_onnxruntime, call, threads=0),
        "onnxruntime, one batch, 1 thread": partial(_onnxruntime, call, threads=1),
        "OpenVINO, one batch": partial(_openvino, call),
    }
    operations = 2 * CALLS * sum(weights * positions for weights, positions in _PRODUCTS.values())
    return Workload(
        1.2,
        peers,
        {"Hilt step_many": partial(_hilt, call)},
        checked_steps=READY_FRAMES,
        ceiling=ceilings.peak(operations),
    )


class Callers:
    """Separate streams of one Hilt session, each at its own place in the recording."""

    def __init__(self, call: Call, count: int) -> None:
        import hilt

        self.session = hilt.Session(hilt.load(call.model))
        self.streams = [call.stream(self.session) for _ in range(count)]
        # Each frame is copied, as a server's frames do not lie side by side.
        self.feeds: list[Feeds] = [
            {stream: {"input": frame[None].copy()} for stream, frame in zip(self.streams, batch, strict=True)}
            for batch in _batches(call, count)
        ]

    def reset(self) -> None:
        for stream in self.streams:
            stream.reset()

    def step_together(self, steps: int) -> Array:
        for feeds in islice(cycle(self.feeds), steps):
            results = self.session.step_many(feeds)
        return stacked(results.values())


def stacked(results: Iterable[Array]) -> Array:
    """Join the streams' results into what a batch would have given."""
    return np.concatenate(list(results))


def _batches(call: Call, count: int) -> list[Array]:
    starts = np.arange(count) * len(call.frames) // count
    return [call.frames[(starts + index) % len(call.frames), 0] for index in range(READY_FRAMES)]


def _states(call: Call) -> list[Array]:
    """A peer reads one and writes the other, by turns."""
    return [call.zeros.repeat(CALLS, axis=1) for _ in range(2)]


def _hilt(call: Call) -> Loop:
    callers = Callers(call, CALLS)
    return Rewound(callers.reset, callers.step_together)


def _onnxruntime(call: Call, threads: int) -> Loop:
    session, batches, states = engines.onnxruntime(call.model, threads), _batches(call, CALLS), _states(call)
    rate, output = call.feeds()["sr"], np.zeros((CALLS, 1), np.float32)
    buffers = [
        ({"input": batch, "state": old, "sr": rate}, {"output": output, "stateN": new})
        for batch, (old, new) in zip(batches, cycle([states, states[::-1]]))
    ]
    bindings = [(engines.bind(session, *arrays), arrays) for arrays in buffers]

    def loop(steps: int) -> Array:
        for binding, _kept_alive in islice(cycle(bindings), steps):
            session.run_with_iobinding(binding)
        return output

    return Rewound(partial(states[0].fill, 0), loop)


def _openvino(call: Call) -> Loop:
    batches, states = _batches(call, CALLS), _states(call)
    request = engines.openvino(call.model, {"input": batches[0].shape, "state": states[0].shape})
    from openvino import Tensor  # only now that `engines` has imported the package in its own way

    request.get_tensor("sr").data[...] = call.rate
    inputs, carried = ([Tensor(array, shared_memory=True) for array in each] for each in (batches, states))

    def loop(steps: int) -> Array:
        old, new = carried
        for batch in islice(cycle(inputs), steps):
            request.set_tensor("input", batch)
            request.set_tensor("state", old)
            request.set_tensor("stateN", new)
            request.infer(share_outputs=True)
            old, new = new, old
        return np.array(request.get_tensor("output").data)

    return Rewound(partial(states[0].fill, 0), loop)
