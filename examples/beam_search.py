"""Beam search. It sees only logits, so the model's state is the caller's to keep."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Beam(NamedTuple):
    """Some tokens, their log probability, and which beam of the step before they continue."""

    tokens: tuple[int, ...] = ()
    score: float = 0.0
    parent: int = 0


class Rules(NamedTuple):
    """How many beams go on, the token that ends one, and the tokens that are barred, always or at first."""

    width: int
    end: int
    barred: Sequence[int]
    barred_at_first: Sequence[int]


def extend(beams: list[Beam], logits: list[Floats], rules: Rules) -> tuple[list[Beam], list[Beam]]:
    """Return the best beams that are one token longer, and those that end and are as good. Best are first."""
    candidates = []
    for parent, (beam, row) in enumerate(zip(beams, logits, strict=True)):
        row = row.copy()
        row[rules.barred] = -np.inf
        if not beam.tokens:
            row[rules.barred_at_first] = -np.inf
        row -= row.max()
        base = beam.score - float(np.log(np.exp(row).sum()))
        # One more than the width, as one of them may be the end.
        for token in np.argpartition(row, -rules.width - 1)[-rules.width - 1 :].tolist():
            candidates.append(Beam((*beam.tokens, token), base + float(row[token]), parent))
    going: list[Beam] = []
    ended: list[Beam] = []
    for beam in sorted(candidates, key=lambda beam: -beam.score):
        (ended if beam.tokens[-1] == rules.end else going).append(beam)
        if len(going) == rules.width:
            break
    return going, ended


def search(first: Floats, step: Callable[[list[Beam]], list[Floats]], rules: Rules, longest: int) -> Beam:
    """Return the beam that is likeliest for its length, from the `first` token's logits on.

    `step` feeds each beam's last token to the state of its parent, and returns the logits of the next.
    """
    beams, finished = extend([Beam()], [first], rules)
    while len(finished) < rules.width and len(beams[0].tokens) < longest:
        beams, ended = extend(beams, step(beams), rules)
        finished += ended
    return max((finished + beams)[: rules.width], key=lambda beam: beam.score / len(beam.tokens))
