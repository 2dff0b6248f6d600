"""The workload of many chats at once: one token of SmolLM2 for each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ceilings
import llamacpp
from decoder_files import PAGE_TOKENS, feeds, for_hilt, fused, page
from decoder_work import token_operations
from decoders import TOLERANCES, Bound, Streamed, scaled
from many import Feeds, stacked
from processes import in_fresh_process
from race import Array, Loop, Rewound, Workload, check_agreement, median_times
from report import Row, duration

CHATS, SEEN = 16, 128
# Hilt's feeds are made ready for so many steps, and onnxruntime's cache has so many positions.
# No round needs as many.
READY_STEPS, ROOM = 256, 256
SHORTEST, LONGEST = 10, 500
RAGGED_COST = 1.1


def users() -> Workload:
    """SmolLM2-135M in float32, one token for each of 16 chats, after 128."""
    return _users(32, 1.25)


def users_q8() -> Workload:
    """SmolLM2-135M in 8 bits, one token for each of 16 chats, after 128."""
    return _users(8, 1.4)


def users_q4() -> Workload:
    """SmolLM2-135M in 4 bits, one token for each of 16 chats, after 128."""
    return _users(4, 1.4)


def ragged(rounds: int) -> Iterator[Row]:
    """A token for each of 16 chats of 10 to 500 tokens, beside chats that are all of one length."""
    spread = np.linspace(SHORTEST, LONGEST, CHATS).round().astype(int).tolist()
    mean = sum(spread) // CHATS
    groups = [spread, [mean] * CHATS, [LONGEST] * CHATS]
    uneven, even, longest = in_fresh_process("Hilt", partial(_times, for_hilt(32), _texts(), groups, rounds))
    yield Row(f"all of {LONGEST}", duration(longest))
    yield Row(f"all of {mean}, the mean", duration(even))
    yield Row(
        f"from {SHORTEST} to {LONGEST}",
        f"{duration(uneven)}, {uneven / even:.2f} x the mean",
        f"at most {RAGGED_COST} x",
        uneven <= RAGGED_COST * even,
    )


class Chats:
    """Separate streams of one Hilt session, each about to go on from its own length of its own text."""

    def __init__(self, model: Path, texts: Array, lengths: Sequence[int]) -> None:
        opened = Streamed(model)
        self.session, inputs = opened.session, partial(feeds, positions=opened.positions)
        chats = [(opened.stream.fork(), text, length) for text, length in zip(texts, lengths, strict=True)]
        for stream, text, length in chats:
            stream.step(inputs(text[: length - 1], 0))
        self.saved = {stream: stream.snapshot() for stream, _, _ in chats}
        self.last_of_prompt, *self.feeds = (
            {stream: inputs(text[[length + step]], length + step) for stream, text, length in chats}
            for step in range(-1, READY_STEPS)
        )

    def together(self) -> Loop:
        return self._loop(self.session.step_many)

    def one_by_one(self) -> Loop:
        return self._loop(lambda each: {stream: stream.step(own) for stream, own in each.items()})

    def _loop(self, step: Callable[[Feeds], dict[Any, Array]]) -> Loop:
        def rewind() -> None:
            for stream, snapshot in self.saved.items():
                stream.restore(snapshot)
            # The first step after going back copies each cache, which no step of a chat does.
            step(self.last_of_prompt)

        def loop(steps: int) -> Array:
            for index in range(steps):
                logits = step(self.feeds[index])
            return scaled(stacked(logits.values()))

        return Rewound(rewind, loop)


def _users(bits: int, target: float) -> Workload:
    texts = _texts()
    return Workload(
        target,
        {"onnxruntime, fused, one batch": partial(_onnxruntime, fused(bits), texts)},
        {"Hilt step_many": partial(_hilt, for_hilt(bits), texts)},
        tolerance=TOLERANCES[bits],
        timed_peers=llamacpp.batch_timers(bits, chats=CHATS, seen=SEEN),
        ceiling=ceilings.peak(CHATS * in_fresh_process("operations", partial(token_operations, SEEN))),
    )


def _texts() -> Array:
    """Each chat starts at its own place in the page."""
    text = page()
    return np.stack([np.roll(text, -start) for start in range(0, PAGE_TOKENS, PAGE_TOKENS // CHATS)])


def _hilt(model: Path, texts: Array) -> Loop:
    return Chats(model, texts, [SEEN] * CHATS).together()


def _onnxruntime(model: Path, texts: Array) -> Loop:
    """There is nothing to rewind, as a step writes where its mask says."""
    bound = Bound(model, ROOM, CHATS)
    bound.step(texts[:, :SEEN], 0)
    ready = [feeds(texts[:, [seen]], seen, positions=False) for seen in range(SEEN, ROOM)]

    def loop(steps: int) -> Array:
        for index in range(steps):
            logits = bound.run(ready[index])
        return scaled(logits)

    return loop


def _times(model: Path, texts: Array, groups: list[list[int]], rounds: int) -> list[float]:
    loops = []
    for lengths in groups:
        chats = Chats(model, texts, lengths)
        check_agreement({"step": chats.one_by_one()(2), "step_many": chats.together()(2)})
        loops.append(chats.together())
    return median_times(loops, rounds)
