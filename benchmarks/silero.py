"""The workload of stepping Silero VAD over a recording, reading each frame's probability as it comes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import engines
from assets import fetch
from race import Array, Contender, Loop, Workload


@dataclass(frozen=True)
class Call:
    """A model and the audio to step it over."""

    model: Path
    frames: Array
    zeros: Array
    rate: int

    def audio(self, steps: int) -> Iterator[Array]:
        """Return `steps` frames, starting the recording again when it ends."""
        return islice(cycle(self.frames), steps)

    def feeds(self) -> dict[str, Array]:
        """Return new arrays holding the first step's feeds."""
        return {
            "input": self.frames[0].copy(),
            "state": self.zeros.copy(),
            "sr": np.array(self.rate, np.int64),
        }

    def stream(self, session: Any) -> Any:
        """Start a stream in a Hilt session of this model."""
        initial = {"state": self.zeros, "sr": self.rate}
        return session.stream("output", state={"state": "stateN"}, initial=initial)


def sample_call(asset: str = "silero_vad") -> Call:
    """Pair a model with the demo's recording."""
    import vad  # not at the top, where it would bring Hilt into the peers' processes

    frames = vad.frames(vad.read_audio(fetch("speech")), vad.RATE)
    return Call(fetch(asset), frames, np.zeros(vad.STATE_SHAPE, np.float32), vad.RATE)


def silero() -> Workload:
    """One frame of a stream through Silero VAD 6.3."""
    return _workload(sample_call("silero_vad"), openvino_asset="silero_vad")


def silero_6_2() -> Workload:
    """One frame of a stream through Silero VAD 6.2.3."""
    # OpenVINO cannot read this version's general export, so it gets the one that Silero made for it.
    return _workload(sample_call("silero_vad_6_2"), openvino_asset="silero_vad_6_2_openvino")


def _workload(call: Call, openvino_asset: str) -> Workload:
    peers: dict[str, Contender] = {
        "onnxruntime": partial(_onnxruntime, call, threads=0),
        "onnxruntime, 1 thread": partial(_onnxruntime, call, threads=1),
        "onnxruntime, bound buffers": partial(_onnxruntime_bound, call, threads=0),
        "onnxruntime, bound buffers, 1 thread": partial(_onnxruntime_bound, call, threads=1),
        "OpenVINO": partial(_openvino, replace(call, model=fetch(openvino_asset))),
    }
    hilt: dict[str, Contender] = {
        "Hilt stream.step": partial(_hilt_stream, call),
        "Hilt keep": partial(_hilt_keep, call),
        "Hilt compat.v1, get_session_handle": partial(_hilt_v1, call),
    }
    return Workload(2, peers, hilt, checked_steps=len(call.frames))


def _hilt_stream(call: Call) -> Loop:
    import hilt

    return stream_loop(call, hilt.Session(hilt.load(call.model)))


def stream_loop(call: Call, session: Any) -> Loop:
    stream = call.stream(session)

    def loop(steps: int) -> Array:
        stream.reset()
        return np.array([stream.step({"input": frame}).item() for frame in call.audio(steps)], np.float32)

    return loop


def _hilt_keep(call: Call) -> Loop:
    import hilt

    return run_loop(call, hilt.Session(hilt.load(call.model)), ["output", hilt.keep("stateN")], call.rate)


def _hilt_v1(call: Call) -> Loop:
    import hilt

    tf = engines.v1(engines.HILT_V1)
    graph = hilt.load(call.model)
    with graph.as_default():
        handle = tf.get_session_handle(graph.outputs["stateN"])
    return run_loop(call, tf.Session(graph=graph), ["output", handle], call.rate)


def _onnxruntime(call: Call, threads: int) -> Loop:
    return run_loop(call, engines.onnxruntime(call.model, threads), ["output", "stateN"], call.feeds()["sr"])


def run_loop(call: Call, session: Any, fetches: list[Any], rate: int | Array) -> Loop:
    def loop(steps: int) -> Array:
        state, probabilities = call.zeros, []
        for frame in call.audio(steps):
            probability, state = session.run(fetches, {"input": frame, "state": state, "sr": rate})
            probabilities.append(probability.item())
        return np.array(probabilities, np.float32)

    return loop


def _onnxruntime_bound(call: Call, threads: int) -> Loop:
    session, feeds = engines.onnxruntime(call.model, threads), call.feeds()
    states, output = [call.zeros.copy(), call.zeros.copy()], np.zeros((1, 1), np.float32)
    bindings = [
        engines.bind(session, {**feeds, "state": old}, {"output": output, "stateN": new})
        for old, new in (states, states[::-1])
    ]

    def loop(steps: int) -> Array:
        states[0][...] = call.zeros
        probabilities = []
        for frame, binding in zip(call.audio(steps), cycle(bindings)):
            feeds["input"][...] = frame
            session.run_with_iobinding(binding)
            probabilities.append(output.item())
        return np.array(probabilities, np.float32)

    return loop


def _openvino(call: Call) -> Loop:
    request = engines.openvino(call.model, {"input": call.frames[0].shape, "state": call.zeros.shape})
    feeds = call.feeds()
    for port in request.model_inputs:
        request.get_tensor(port).data[...] = feeds[port.any_name]
    # Using the request's own buffers skips the conversions that `infer(feeds)` makes.
    audio, state, output, new_state = (
        request.get_tensor(name).data for name in ("input", "state", "output", "stateN")
    )

    def loop(steps: int) -> Array:
        state[...] = call.zeros
        probabilities = []
        for frame in call.audio(steps):
            audio[...] = frame
            request.infer(share_outputs=True)
            state[...] = new_state
            probabilities.append(output.item())
        return np.array(probabilities, np.float32)

    return loop
