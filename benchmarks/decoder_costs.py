"""What a language model costs besides its steps: binding, loading, memory, and accuracy when quantised."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import engines
import loading
from decoder_files import DISTILGPT2, SMOLLM2, exported, feeds, for_hilt, fused, page
from decoders import SEEN, TOLERANCES, Bound, Opener, Streamed
from processes import in_fresh_process
from race import Array, check_agreement
from report import MIB, Row, duration
from resident import resident

# The most that may be resident, as a share of the file, by the bits of its matrices.
RESIDENT = {32: 0.65, 8: 1.25, 4: 1.25}
CHAT_PROMPT, CHAT_TOKENS = 32, 64
PERPLEXITY_RISE = 0.02
_BINDING_STEPS = 20


def binding(rounds: int) -> Iterator[Row]:
    """The share of a SmolLM2 token, after 500, that goes on binding the plan to its new length."""
    model, text, shares = Streamed(exported(SMOLLM2)), page(), []
    model.step(text[:SEEN], 0)
    # The first round also plans.
    for first in range(SEEN, SEEN + (rounds + 1) * _BINDING_STEPS, _BINDING_STEPS):
        before, start = model.session.stats().binding_nanoseconds, time.perf_counter_ns()
        for seen in range(first, first + _BINDING_STEPS):
            model.step(text[seen : seen + 1], seen)
        spent = model.session.stats().binding_nanoseconds - before
        shares.append((spent / (time.perf_counter_ns() - start), spent / 1e9 / _BINDING_STEPS))
    share, seconds = statistics.median_low(shares[1:])
    yield Row("binding in a token", f"{share:.1%}, {duration(seconds)}", "under 2%", share < 0.02)


def load_decoders(rounds: int) -> Iterator[Row]:
    """Loading each language model's file, and a first token."""
    token = page()[:1]
    for decoder in (DISTILGPT2, SMOLLM2):
        first = feeds(token, 0, positions=True) | decoder.cache(0)
        yield from loading.rows(decoder.name, loading.measure(exported(decoder), "logits", [first], rounds))
    first = feeds(token, 0, positions=False) | SMOLLM2.cache(0)
    for bits, tolerance in TOLERANCES.items():
        loads = loading.measure(fused(bits), "logits", [first], rounds, tolerance)
        yield from loading.rows(f"fused, {bits} bits", loads)


def memory(_rounds: int) -> Iterator[Row]:
    """The whole process's resident memory in a short chat with SmolLM2, over the size of its file."""
    text = page()[:CHAT_TOKENS]
    for bits, most in RESIDENT.items():
        model, theirs = for_hilt(bits), fused(bits)
        before, held = in_fresh_process("Hilt", partial(_chat, partial(Streamed, model), text))
        _, peer = in_fresh_process("onnxruntime", partial(_chat, partial(Bound, theirs, len(text)), text))
        size = model.stat().st_size
        measured = f"{held / size:.2f} (onnxruntime {peer / theirs.stat().st_size:.2f})"
        yield Row(
            f"{bits} bits, {held / MIB:.0f} of {size / MIB:.0f} MiB",
            measured,
            f"at most {most}",
            held <= most * size,
        )
    yield Row("Python and numpy, counted in each", f"{before / MIB:.0f} MiB")


def _chat(opener: Opener, text: Array) -> tuple[int, int]:
    before, model = resident().now, opener()
    model.step(text[:CHAT_PROMPT], 0)
    for seen in range(CHAT_PROMPT, len(text)):
        model.step(text[seen : seen + 1], seen)
    return before, resident().now


def perplexity(_rounds: int) -> Iterator[Row]:
    """SmolLM2's perplexity on a page of Python's manual, with its weights quantised on loading."""
    surprises = partial(_surprises, exported(SMOLLM2), page())
    exact = {name: in_fresh_process(name, partial(surprises, name)) for name in ("onnxruntime", "Hilt")}
    check_agreement(exact, 1e-3)
    base = float(np.exp(exact["Hilt"].mean()))
    yield Row("float32", f"{base:.3f}")
    for weights in ("int8", "int4"):
        value = float(np.exp(in_fresh_process(weights, partial(surprises, "Hilt", weights)).mean()))
        rise = value / base - 1
        row = Row(f'weights="{weights}"', f"{value:.3f}, {rise:+.2%}")
        if weights == "int8":
            row = row._replace(target=f"under {PERPLEXITY_RISE:+.0%}", met=rise < PERPLEXITY_RISE)
        yield row


def _surprises(
    model: Path, text: Array, engine: str, weights: Literal["int8", "int4"] | None = None
) -> Array:
    """Return the negative log-likelihood of each token after the first."""
    if engine == "Hilt":
        import hilt

        session = hilt.Session(hilt.load(model, weights=weights))
    else:
        session = engines.onnxruntime(model)
    logits = session.run(["logits"], feeds(text[:-1], 0, positions=True) | SMOLLM2.cache(0))[0][0]
    logits = logits - logits.max(1, keepdims=True)
    return np.asarray(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), text[1:]])
