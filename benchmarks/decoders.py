"""Language models: SmolLM2 beside onnxruntime and llama.cpp at their best, and distilgpt2's plain export."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import ceilings
import engines
import llamacpp
from decoder_files import DISTILGPT2, PAGE_TOKENS, SMOLLM2, exported, feeds, for_hilt, fused, page
from decoder_work import prompt_operations, token_bytes
from processes import in_fresh_process
from race import TOLERANCE, Array, Loop, Rewound, Workload

SEEN = 500
# As shares of the largest logit. Rounding activations to int8 moves a logit by up to 0.04 in onnxruntime, and
# each engine rounds in its own way. Losing two positions of the cache moves one by 0.4.
TOLERANCES = {32: TOLERANCE, 8: 0.1, 4: 0.1}


class Bound:
    """SmolLM2 in onnxruntime. Each cache is one buffer, bound as both the past and the present."""

    def __init__(self, model: Path, room: int, chats: int = 1) -> None:
        self.session, self.cache = engines.onnxruntime(model), SMOLLM2.cache(room, chats)
        self.logits = np.empty((chats, 1, self.session.get_outputs()[0].shape[-1]), np.float32)
        presents = {present: self.cache[past] for past, present in SMOLLM2.state().items()}
        self.binding = engines.bind(self.session, self.cache, {"logits": self.logits} | presents)

    def step(self, tokens: Array, seen: int) -> Array:
        return self.run(feeds(tokens, seen, positions=False))

    def run(self, inputs: dict[str, Array]) -> Array:
        for name, value in inputs.items():
            self.binding.bind_cpu_input(name, value)
        self.session.run_with_iobinding(self.binding)
        return self.logits[:, -1]

    def bookmark(self) -> Callable[[], None]:
        """There is nothing to go back to, as a step writes where `seen` says."""
        return lambda: None


class Streamed:
    """SmolLM2 in Hilt, whose stream holds the cache."""

    def __init__(self, model: Path) -> None:
        import hilt

        graph = hilt.load(model)
        with graph.as_default():
            last = graph.outputs["logits"][:, -1]
        self.session, self.positions = hilt.Session(graph), "position_ids" in graph.inputs
        self.stream = self.session.stream(last, state=SMOLLM2.state(), initial=SMOLLM2.cache(0))

    def step(self, tokens: Array, seen: int) -> Array:
        return np.asarray(self.stream.step(feeds(tokens, seen, positions=self.positions)))

    def bookmark(self) -> Callable[[], None]:
        """Return what takes the cache back to how it is now."""
        return partial(self.stream.restore, self.stream.snapshot())


Opener = Callable[[], Bound | Streamed]


def scaled(logits: Array) -> Array:
    """A logit's error follows the largest of its row, not its own size."""
    return np.asarray(logits / np.abs(logits).max(-1, keepdims=True))


def _tokens(opener: Opener, text: Array) -> Loop:
    model = opener()
    model.step(text[: SEEN - 1], 0)
    go_back = model.bookmark()

    def rewind() -> None:
        # Hilt's first step after going back copies the cache, which no step of a chat does.
        go_back()
        model.step(text[SEEN - 1 : SEEN], SEEN - 1)

    def loop(steps: int) -> Array:
        for seen in range(SEEN, SEEN + steps):
            logits = model.step(text[seen : seen + 1], seen)
        return scaled(logits)

    return Rewound(rewind, loop)


def _prompts(opener: Opener, text: Array) -> Loop:
    model = opener()
    go_back = model.bookmark()

    def loop(steps: int) -> Array:
        for _ in range(steps):
            go_back()
            logits = model.step(text[:SEEN], 0)
        return scaled(logits)

    return loop


def _token(bits: int, target: float) -> Workload:
    text, model = page(), for_hilt(bits)
    return Workload(
        target,
        {"onnxruntime, fused": partial(_tokens, partial(Bound, fused(bits), PAGE_TOKENS), text)},
        {"Hilt": partial(_tokens, partial(Streamed, model), text)},
        tolerance=TOLERANCES[bits],
        timed_peers=llamacpp.timers(bits, seen=SEEN, prompt=0),
        ceiling=ceilings.bandwidth(in_fresh_process("bytes", partial(token_bytes, SMOLLM2, model, SEEN))),
    )


def _prompt(bits: int, target: float) -> Workload:
    text = page()
    return Workload(
        target,
        {"onnxruntime, fused": partial(_prompts, partial(Bound, fused(bits), SEEN), text)},
        {"Hilt": partial(_prompts, partial(Streamed, for_hilt(bits)), text)},
        checked_steps=2,
        tolerance=TOLERANCES[bits],
        timed_peers=llamacpp.timers(bits, seen=0, prompt=SEEN),
        ceiling=ceilings.peak(in_fresh_process("operations", partial(prompt_operations, SEEN))),
    )


def _plain_tokens(engine: str, model: Path, seen: int) -> Loop:
    """No peer copies its cache through numpy more than it must."""
    cache, state = DISTILGPT2.cache(seen), DISTILGPT2.state()
    if engine == "Hilt":
        import hilt

        stream = hilt.Session(hilt.load(model)).stream("logits", state=state, initial=cache)
    elif engine == "onnxruntime":
        session = engines.onnxruntime(model)
    else:
        request = engines.openvino(model, {})

    def loop(steps: int) -> Array:
        past, names = cache, ["logits", *state.values()]
        if engine == "Hilt":
            stream.reset()
        for position in range(seen, seen + steps):
            token = feeds(np.array([100 + position]), position, positions=True)
            if engine == "Hilt":
                logits = stream.step(token)
                continue
            if engine == "onnxruntime":
                logits, *present = session.run(names, token | past)
            else:
                results = request.infer(token | past, share_inputs=True)
                logits, *present = (results[name] for name in names)
            past = dict(zip(state, present, strict=True))
        return scaled(logits)

    return loop


def _distilgpt2(seen: int, target: float) -> Workload:
    model = exported(DISTILGPT2)
    return Workload(
        target,
        {peer: partial(_plain_tokens, peer, model, seen) for peer in ("onnxruntime", "OpenVINO")},
        {"Hilt": partial(_plain_tokens, "Hilt", model, seen)},
        ceiling=ceilings.bandwidth(in_fresh_process("bytes", partial(token_bytes, DISTILGPT2, model, seen))),
    )


def distilgpt2_early() -> Workload:
    """distilgpt2, one token after 32."""
    return _distilgpt2(32, 1.3)


def distilgpt2_late() -> Workload:
    """distilgpt2, one token after 900."""
    return _distilgpt2(900, 1.7)


def token() -> Workload:
    """SmolLM2-135M in float32, one token after 500."""
    return _token(32, 1.7)


def token_q8() -> Workload:
    """SmolLM2-135M in 8 bits, one token after 500."""
    return _token(8, 1.3)


def token_q4() -> Workload:
    """SmolLM2-135M in 4 bits, one token after 500."""
    return _token(4, 1.25)


def prompt() -> Workload:
    """SmolLM2-135M in float32, from a prompt of 500 tokens to the last logits."""
    return _prompt(32, 1.05)


def prompt_q8() -> Workload:
    """SmolLM2-135M in 8 bits, from a prompt of 500 tokens to the last logits."""
    return _prompt(8, 1.3)


def prompt_q4() -> Workload:
    """SmolLM2-135M in 4 bits, from a prompt of 500 tokens to the last logits."""
    return _prompt(4, 1.3)
