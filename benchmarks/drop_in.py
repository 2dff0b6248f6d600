"""The workload of code that was written for onnxruntime, and is given `hilt.onnxruntime` instead."""

import importlib
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from assets import fetch
from race import Array, Loop, Workload

RATE, CHUNK, CONTEXT, STATE_SHAPE = 16000, 512, 64, (2, 1, 128)


def silero_wrapper() -> Workload:
    """One chunk through the loop of silero-vad 6.3's ONNX wrapper, with arrays for its state."""
    import vad  # not at the top, where it would bring Hilt into the peer's process

    audio = vad.read_audio(fetch("speech"))
    chunks = audio[: len(audio) // CHUNK * CHUNK].reshape(-1, 1, CHUNK)
    given = partial(_wrapper, fetch("silero_vad"), chunks)
    peers, hilt = ({module: partial(given, module)} for module in ("onnxruntime", "hilt.onnxruntime"))
    return Workload(2.5, peers, hilt, checked_steps=len(chunks))


def _wrapper(model: Path, chunks: Array, module: str) -> Loop:
    """Makes the wrapper's calls. It keeps its arrays in PyTorch's tensors between them, and this does not."""
    ort = importlib.import_module(module)
    options = ort.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    session = ort.InferenceSession(str(model), providers=["CPUExecutionProvider"], sess_options=options)

    def loop(steps: int) -> Array:
        state, context = np.zeros(STATE_SHAPE, np.float32), np.zeros((1, CONTEXT), np.float32)
        probabilities = []
        for chunk in islice(cycle(chunks), steps):
            frame = np.concatenate([context, chunk], axis=1)
            feeds = {"input": frame, "state": state, "sr": np.array(RATE, dtype="int64")}
            probability, state = session.run(None, feeds)
            context = frame[..., -CONTEXT:]
            probabilities.append(probability.item())
        return np.array(probabilities, np.float32)

    return loop
