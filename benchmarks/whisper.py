"""Whisper tiny's decoder in a beam search: forks stepped together, beside one batch in onnxruntime."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import engines
import mel
from assets import fetch
from beam_search import Beam, Rules, extend
from made import made
from race import Array, Loop, Rewound, Workload

WIDTH = 4
# The tokens that each beam has when timing starts. The recording has about 90.
SEEN = 30


class Batch:
    """The beams as rows in onnxruntime. The text's caches go back and forth between two bound buffers."""

    def __init__(self, decoder: Path, samples: Array, prompt: list[int], room: int) -> None:
        features = {"input_features": mel.spectrogram(samples)}
        (sound,) = engines.onnxruntime(fetch("whisper_encoder")).run(["last_hidden_state"], features)
        merged = engines.onnxruntime(fetch("whisper_decoder"))
        pasts = [own for own in merged.get_inputs() if own.name.startswith("past_key_values")]
        _, self.heads, _, self.size = pasts[0].shape
        feeds = {own.name: np.zeros((1, self.heads, 0, self.size), np.float32) for own in pasts}
        opening = {"input_ids": [prompt], "encoder_hidden_states": sound, "use_cache_branch": [False]}
        logits, *caches = merged.run(["logits", *map(_present, feeds)], feeds | opening)
        rows = {name: cache.repeat(WIDTH, 0) for name, cache in zip(feeds, caches, strict=True)}

        self.first, self.names = logits[0, -1], [name for name in rows if ".decoder." in name]
        self.prompted = np.stack([rows.pop(name) for name in self.names])
        self.buffers = np.zeros((2, len(self.names) * WIDTH * self.heads * room * self.size), np.float32)
        self.tokens = np.zeros((WIDTH, 1), np.int64)
        self.logits = np.zeros((WIDTH, 1, len(self.first)), np.float32)
        self.session, self.inputs = engines.onnxruntime(decoder), rows | {"input_ids": self.tokens}
        self.binding = engines.bind(self.session, self.inputs, {"logits": self.logits})

    def begin(self) -> Array:
        self.length, self.rows = self.prompted.shape[-2], [0]
        self.caches(self.length)[:] = self.prompted
        return np.asarray(self.first)

    def caches(self, length: int) -> Array:
        shape = (len(self.names), WIDTH, self.heads, length, self.size)
        return np.asarray(self.buffers[length % 2, : np.prod(shape)].reshape(shape))

    def step(self, beams: list[Beam]) -> list[Array]:
        past, present = self.caches(self.length), self.caches(self.length + 1)
        # A beam's first child takes over its row. Only the others are copied, to the rows of beams that died.
        parents = [self.rows[beam.parent] for beam in beams]
        free, self.rows = [row for row in range(WIDTH) if row not in parents], []
        for beam, parent in zip(beams, parents, strict=True):
            row = free.pop() if parent in self.rows else parent
            if row != parent:
                for cache in past:
                    cache[row] = cache[parent]
            self.tokens[row] = beam.tokens[-1]
            self.rows.append(row)
        for name, old, new in zip(self.names, past, present, strict=True):
            self.binding.bind_input(name, "cpu", 0, np.float32, old.shape, old.ctypes.data)
            self.binding.bind_output(_present(name), "cpu", 0, np.float32, new.shape, new.ctypes.data)
        self.session.run_with_iobinding(self.binding)
        self.length += 1
        return [self.logits[row, 0] for row in self.rows]


class Forks:
    """The beams as streams in Hilt, just as the example has them."""

    def __init__(self, samples: Array, prompt: list[int]) -> None:
        from transcribe import Whisper

        self.whisper, self.prompt = Whisper(), prompt
        self.sound = self.whisper.listen(samples)

    def begin(self) -> Array:
        logits, self.beams = self.whisper.begin(self.sound, self.prompt)
        return logits

    def step(self, beams: list[Beam]) -> list[Array]:
        return self.beams.step(beams)


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


def _cached_branch(path: Path) -> None:
    """Write the decoder as onnxruntime runs it best: with no `If`, and only the outputs that are read."""
    import onnx

    model = onnx.load(fetch("whisper_decoder"))
    (choice,) = model.graph.node
    branch = onnx.helper.get_node_attr_value(choice, "then_branch")
    branch.input.extend(model.graph.input)
    branch.initializer.extend(model.graph.initializer)
    model.graph.CopyFrom(branch)
    inputs = [own.name for own in branch.input if own.name.startswith(("input_ids", "past_key_values"))]
    outputs = ["logits", *(_present(name) for name in inputs if ".decoder." in name)]
    onnx.save(onnx.utils.Extractor(model).extract_model(inputs, outputs), path)


def _search(opener: Callable[[], Batch | Forks], rules: Rules) -> Loop:
    model, beams = opener(), [Beam()]

    def loop(steps: int) -> Array:
        nonlocal beams
        for _ in range(steps):
            logits = model.step(beams)
            beams, _ = extend(beams, logits, rules)
        # A logit's error follows the largest of them, not its own size.
        return np.asarray(np.stack(logits) / np.abs(logits).max())

    def rewind() -> None:
        nonlocal beams
        beams, _ = extend([Beam()], [model.begin()], rules)
        loop(SEEN - 1)

    return Rewound(rewind, loop)


def beams() -> Workload:
    """Whisper tiny's decoder, one step of a search with four beams."""
    import soundfile

    samples, _ = soundfile.read(fetch("speech"), dtype="float32", frames=mel.RATE * mel.SECONDS)
    config = json.loads(fetch("whisper_generation").read_text())
    rules = Rules(WIDTH, config["eos_token_id"], config["suppress_tokens"], config["begin_suppress_tokens"])
    prompt = [
        config["decoder_start_token_id"],
        config["lang_to_id"]["<|en|>"],
        config["task_to_id"]["transcribe"],
        config["no_timestamps_token_id"],
    ]
    decoder = made("whisper-tiny-cached-branch.onnx", _cached_branch)
    batch = partial(Batch, decoder, samples, prompt, config["max_length"])
    return Workload(
        1.2,
        {"onnxruntime, one batch": partial(_search, batch, rules)},
        {"Hilt": partial(_search, partial(Forks, samples, prompt), rules)},
    )
