"""Each primitive in a batch, for every mix of operands that are a stream's own and that are shared.

Each is also tried between two products by shared weights, so that it gets stacked operands and must give a
stacked result.
"""

import contextlib
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from batch_checks import assert_close, assert_equal, noting, stacking
from primitive_cases import CASES, DRAWS, Input, N, mixer
from samples import FLOATS, INTS

import hilt

COUNTS = [2, 3, 70]
# With as many rows as streams, a rule that took one axis for the other would still fit.
ROWS, RAGGED = 3, [3, 1, 2, 1, 5]


class Form(NamedTuple):
    """What the operands that streams share are, whether sizes are declared, and whether products surround."""

    shared: str
    known: bool
    between_products: bool


FORMS = [
    Form("constant", known=True, between_products=False),
    Form("constant", known=False, between_products=False),
    Form("constant", known=True, between_products=True),
    Form("constant", known=False, between_products=True),
    Form("fed", known=False, between_products=True),
    Form("variable", known=True, between_products=True),
]


class Mix:
    """A case, in which the operands at the places `own` differ from stream to stream."""

    def __init__(self, case, own, form):
        self.case, self.own, self.form, self.rng = case, own, form, np.random.default_rng(0)
        self.inputs = [self.input(place, operand) for place, operand in enumerate(case.operands)]
        self.graph, self.fetches, self.initializers = case.build(self.inputs)
        if form.between_products:
            self.fetches = [multiplied(y) for y in self.fetches]
        fed = [place for place, given in enumerate(self.inputs) if given.kind == "fed"]
        self.names = {place: case.feed_name.format(place) for place in fed}
        ragged = {place for place, operand in enumerate(case.operands) if N in operand.shape}
        self.can_be_ragged = bool(ragged) and ragged <= set(own) and not form.known

    def __str__(self):
        return f"with own operands {self.own}, in {self.form}"

    def input(self, place, operand):
        value, is_own = operand.value(self.rng, ROWS), place in self.own
        kind = "fed" if is_own else "constant" if operand.always_constant else self.form.shared
        # The length of a list of sizes or axes is a rank.
        known = self.form.known or (not operand.free and N not in operand.shape)
        is_matrix = operand.dtype == "float32" and value.ndim > 1 and value.size and operand.shape[-1] != N
        weights = mixer(operand) if self.form.between_products and is_own and is_matrix else None
        return Input(kind, value, list(value.shape) if known else [None] * value.ndim, weights)

    def must_stack(self, count):
        """Whether there is a product by shared weights, in streams that can share a plan."""
        weights = [self.inputs[place].kind for place in self.case.weights]
        is_product = bool(weights) and "fed" not in weights and 0 in self.own
        # Streams whose integers differ may need different plans, but among many some are alike.
        alike = count == max(COUNTS) or all(self.case.operands[place].free for place in self.own)
        return alike and (is_product or any(given.mixer is not None for given in self.inputs))

    def calls(self):
        """The feeds of each call, and whether its streams must be stacked."""
        for count in COUNTS:
            yield [self.feeds(ROWS) for _ in range(count)], self.must_stack(count)
        if self.can_be_ragged:
            yield [self.feeds(rows) for rows in RAGGED], self.must_stack(len(RAGGED))

    def feeds(self, rows):
        return {self.names[place]: self.case.operands[place].value(self.rng, rows) for place in self.own}

    def poisoned(self, feeds):
        """Versions of `feeds` with the worst values that their types have."""
        free = {self.names[p]: self.case.operands[p].dtype for p in self.own if self.case.operands[p].free}
        for kind in range(3):
            bad = {name: feeds[name].copy() for name, dtype in free.items() if dtype in FLOATS + INTS}
            for name, x in bad.items():
                floating = free[name] in FLOATS
                top = (ml_dtypes.finfo if floating else np.iinfo)(x.dtype).max
                x.flat[:: 1 + kind] = [np.nan, -np.inf, top][kind] if floating else top
            if bad:
                yield feeds | bad

    @contextlib.contextmanager
    def streams(self):
        """A session, and as many streams as any call needs."""
        with noting(self), hilt.Session(self.graph) as sess:
            sess.run(self.initializers)
            shared = {
                name: sess.put(self.inputs[p].value) for p, name in self.names.items() if p not in self.own
            }
            first = sess.stream(self.fetches, initial=shared)
            yield sess, [first.fork() for _ in range(max(COUNTS))]


def multiplied(y):
    if y.dtype != hilt.float32:
        return y
    return y[None, ..., None] @ np.float32([[1, -0.3]])


def mixes(case):
    places = [place for place, operand in enumerate(case.operands) if not operand.always_constant]
    for count in range(1, len(places) + 1):
        for own, form in itertools.product(itertools.combinations(places, count), FORMS):
            repeats = count == len(places) and form.shared != "constant"
            if not repeats and (case.has_variables or form.shared != "variable"):
                with noting(f"with own operands {own}, in {form}"):
                    mix = Mix(case, own, form)
                yield mix


def step_many(sess, streams, feeds, must_stack):
    with stacking(sess, must_stack):
        return list(sess.step_many(dict(zip(streams, feeds, strict=False))).values())


def each(cases):
    return pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in cases])


@each(CASES)
def test_together_is_as_alone_and_no_stream_reaches_another(case):
    for mix in mixes(case):
        with mix.streams() as (sess, streams):
            for feeds, must_stack in mix.calls():
                clean = step_many(sess, streams, feeds, must_stack)
                for place, (result, own) in enumerate(zip(clean, feeds, strict=True)):
                    with noting(f"for stream {place} of {len(feeds)}"):
                        assert_close(result, streams[place].step(own))
                # Among many streams one kind of poison will do.
                versions = list(mix.poisoned(feeds[1]))[: 1 if len(feeds) == max(COUNTS) else None]
                for bad in versions:
                    results = step_many(sess, streams, [feeds[0], bad, *feeds[2:]], must_stack)
                    with noting(f"among {len(feeds)} streams, beside the poisoned one"):
                        for place in [0, *range(2, len(feeds))]:
                            assert_equal(results[place], clean[place])


@each(DRAWS)
def test_each_stream_draws_what_it_would_in_its_turn(case):
    for mix in mixes(case):
        with mix.streams() as (sess, streams), mix.streams() as (_, twins):
            for feeds, must_stack in mix.calls():
                results = step_many(sess, streams, feeds, must_stack)
                for result, twin, own in zip(results, twins, feeds, strict=False):
                    assert_close(result, twin.step(own))
