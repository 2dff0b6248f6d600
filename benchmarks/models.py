"""Models that people download: a text encoder, two decoders with a KV cache, and a text detector."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import engines
import loading
from assets import AssetError, cache_dir, fetch
from fused_llama import Llama, fused
from race import Array, Loop, Workload
from report import Row, duration

Feeds = dict[str, Array]
# Each with its layers, and its heads of keys.
DECODERS = {"distilbert/distilgpt2": (6, 12), "HuggingFaceTB/SmolLM2-135M": (30, 3)}
GPT, LLAMA = DECODERS
_SMOLLM2 = Llama(layers=30, heads=9, key_heads=3, head_size=64, positions=8192, rotary_base=1e5, epsilon=1e-5)
_EXPORTER = ["--from", "optimum-onnx[onnxruntime]==0.1.0", "--with", "accelerate", "optimum-cli"]


def exported(repository: str) -> Path:
    """Return a decoder as optimum exports it. The first time, that installs PyTorch apart from Hilt."""
    path = cache_dir() / f"{Path(repository).name}.onnx"
    if not path.exists():
        cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
            export = [
                "export",
                "onnx",
                "--model",
                repository,
                "--task",
                "text-generation-with-past",
                "--dtype",
                "fp32",
            ]
            command = [sys.executable, "-m", "uv", "tool", "run", *_EXPORTER, *export, folder]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise AssetError(f"cannot export {repository}: {done.stderr.strip().splitlines()[-1]}")
            Path(folder, "model.onnx").replace(path)
    return path


def _sentence() -> Feeds:
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, 120))
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def _image() -> Feeds:
    return {"x": np.random.default_rng(0).standard_normal((1, 3, 320, 320), np.float32)}


def _cache(repository: str, seen: int) -> Feeds:
    (layers, heads), random = DECODERS[repository], np.random.default_rng(0)
    names = [f"past_key_values.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    return {name: random.standard_normal((1, heads, seen, 64), np.float32) for name in names}


def _state(cache: Feeds) -> dict[str, str]:
    return {name: name.replace("past_key_values", "present") for name in cache}


def _prompt(length: int) -> Feeds:
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, length))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def _token(seen: int) -> Feeds:
    mask = np.ones((1, seen + 1), np.int64)
    return {"input_ids": np.array([[100 + seen]]), "attention_mask": mask, "position_ids": np.array([[seen]])}


def _whole(engine: str, model: Path, feeds: Feeds) -> Loop:
    if engine == "OpenVINO":
        request = engines.openvino(model, {name: array.shape for name, array in feeds.items()})
        run = partial(request.infer, feeds, share_inputs=True, share_outputs=True)
    elif engine == "onnxruntime":
        run = partial(engines.onnxruntime(model).run, None, feeds)
    else:
        import hilt

        graph = hilt.load(model)
        run = partial(hilt.Session(graph).run, list(graph.outputs), feeds)

    def loop(steps: int) -> Array:
        for _ in range(steps):
            results = run()
        return np.array(results[0])

    return loop


def _decoding(engine: str, repository: str, seen: int) -> Loop:
    """No peer copies its cache through numpy more than it must."""
    model, cache = exported(repository), _cache(repository, seen)
    state = _state(cache)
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
            if engine == "Hilt":
                logits = stream.step(_token(position))
                continue
            if engine == "onnxruntime":
                logits, *present = session.run(names, _token(position) | past)
            else:
                results = request.infer(_token(position) | past, share_inputs=True)
                logits, *present = (results[name] for name in names)
            past = dict(zip(state, present, strict=True))
        return np.asarray(logits / np.abs(logits).max())

    return loop


def _fused_prompt(model: Path, length: int) -> Loop:
    """Each cache is one buffer, bound as both the past and the present."""
    session, cache = engines.onnxruntime(model), _cache(LLAMA, length)
    logits = np.empty((1, 1, session.get_outputs()[0].shape[-1]), np.float32)
    feeds, presents = _prompt(length) | cache, {new: cache[old] for old, new in _state(cache).items()}
    binding = engines.bind(session, feeds, {"logits": logits} | presents)

    # The default keeps the bound arrays alive.
    def loop(steps: int, _bound: Feeds = feeds) -> Array:
        for _ in range(steps):
            session.run_with_iobinding(binding)
        return np.asarray(logits[:, -1] / np.abs(logits).max())

    return loop


def _streamed_prompt(model: Path, length: int) -> Loop:
    import hilt

    graph, empty = hilt.load(model), _cache(LLAMA, 0)
    with graph.as_default():
        last = graph.outputs["logits"][:, -1]
    stream = hilt.Session(graph).stream(last, state=_state(empty), initial=empty)
    feeds = _prompt(length) | {"position_ids": np.arange(length)[None]}

    def loop(steps: int) -> Array:
        for _ in range(steps):
            stream.reset()
            logits = stream.step(feeds)
        return np.asarray(logits / np.abs(logits).max())

    return loop


def _race(
    target: float,
    setup: partial[Loop],
    peers: tuple[str, ...] = ("onnxruntime", "OpenVINO"),
    tolerance: float = 1e-4,
) -> Workload:
    return Workload(
        target,
        {peer: partial(setup, peer) for peer in peers},
        {"Hilt": partial(setup, "Hilt")},
        tolerance=tolerance,
    )


def _decoder(target: float, repository: str, seen: int) -> Workload:
    exported(repository)
    return _race(target, partial(_decoding, repository=repository, seen=seen))


def minilm() -> Workload:
    """MiniLM-L6 on 120 tokens."""
    return _race(1.15, partial(_whole, model=fetch("minilm"), feeds=_sentence()))


def minilm_int8() -> Workload:
    """The same, quantised."""
    # A last bit can round an activation to the next of its 256 steps.
    return _race(1, partial(_whole, model=fetch("minilm_int8"), feeds=_sentence()), ("onnxruntime",), 0.25)


def distilgpt2_early() -> Workload:
    """distilgpt2, one token after 32."""
    return _decoder(1.3, GPT, 32)


def distilgpt2_late() -> Workload:
    """distilgpt2, one token after 900."""
    return _decoder(1.7, GPT, 900)


def smollm2() -> Workload:
    """SmolLM2-135M, one token after 500."""
    return _decoder(1.5, LLAMA, 500)


def prompt() -> Workload:
    """SmolLM2-135M, from a prompt of 500 tokens to the last logits."""
    export = exported(LLAMA)
    return Workload(
        1.0,
        {"onnxruntime, fused": partial(_fused_prompt, fused(export, _SMOLLM2), 500)},
        {"Hilt": partial(_streamed_prompt, export, 500)},
    )


def ocr() -> Workload:
    """PP-OCR's detector on 320 by 320 pixels."""
    return _race(0.9, partial(_whole, model=fetch("ocr_detector"), feeds=_image()))


def binding(rounds: int) -> Iterator[Row]:
    """The share of a SmolLM2 token, after 500, that goes on binding the plan to its new length."""
    import hilt

    sess, cache, shares = hilt.Session(hilt.load(exported(LLAMA))), _cache(LLAMA, 500), []
    stream = sess.stream("logits", state=_state(cache), initial=cache)
    positions = itertools.count(500)
    # The first round also plans.
    for _ in range(rounds + 1):
        before, start = sess.stats().binding_nanoseconds, time.perf_counter_ns()
        for position in itertools.islice(positions, 20):
            stream.step(_token(position))
        spent = sess.stats().binding_nanoseconds - before
        shares.append((spent / (time.perf_counter_ns() - start), spent / 20e9))
    share, seconds = statistics.median_low(shares[1:])
    yield Row("binding in a token", f"{share:.1%}, {duration(seconds)}", "under 2%", share < 0.02)


def load_models(rounds: int) -> Iterator[Row]:
    """Loading each of those models and running it once."""
    yield from loading.compare("minilm", fetch("minilm"), "last_hidden_state", _sentence(), rounds)
    yield from loading.compare("ocr", fetch("ocr_detector"), "fetch_name_0", _image(), rounds)
    for repository in DECODERS:
        feeds = _token(1) | _cache(repository, 1)
        yield from loading.compare(Path(repository).name, exported(repository), "logits", feeds, rounds)
