"""Whole models in a batch, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
import tiny_decoder
from batch_checks import assert_equal, stacking, state_of
from tiny_decoder import EMPTY, STATE

import hilt
import vad
from assets import fetch

MODELS = {"plain": tiny_decoder.model(), "grouped_query_attention": tiny_decoder.fused(np.float32)}


class Chats:
    """onnxruntime checks each step, by reading all of the chat's tokens afresh."""

    def __init__(self, sess, source):
        self.sess, self.oracle = sess, onnxruntime.InferenceSession(source)
        self.tokens, self.rng = {}, np.random.default_rng(0)

    def open(self):
        self.tokens[stream := self.sess.stream("logits", STATE, EMPTY)] = []
        return stream

    def fork(self, stream):
        self.tokens[fork := stream.fork()] = list(self.tokens[stream])
        return fork

    def feeds(self, seen, tokens):
        mask = np.ones((1, seen + len(tokens)), np.int64)
        feeds = tiny_decoder.feeds(seen, tokens) | {"attention_mask": mask}
        return {name: value for name, value in feeds.items() if name in self.sess.graph.inputs}

    def step(self, lengths):
        given = {}
        for stream, length in lengths.items():
            new = self.rng.integers(0, tiny_decoder.VOCABULARY, length).tolist()
            given[stream] = self.feeds(len(self.tokens[stream]), new)
            self.tokens[stream] += new
        for stream, logits in self.sess.step_many(given).items():
            wanted, *caches = self.oracle.run(None, self.feeds(0, self.tokens[stream]) | EMPTY)
            close(logits, wanted[:, -lengths[stream] :])
            for name, cache in zip(STATE, caches, strict=True):
                close(stream.state[name].numpy(), cache)


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).max(), strict=True)


@pytest.fixture(params=MODELS)
def chats(request):
    source = MODELS[request.param].SerializeToString()
    with hilt.Session(hilt.load(source)) as sess:
        yield Chats(sess, source)


def test_chats_of_different_lengths_with_a_prompt_among_tokens(chats):
    streams = [chats.open() for _ in range(5)]
    chats.step(dict(zip(streams, [1, 30, 7, 2, 17], strict=True)))
    for step in range(12):
        lengths = dict.fromkeys(streams[step % 3 :], 1)
        if step % 4 == 1:
            streams.insert(2, chats.open())
            lengths = {streams[0]: 1, streams[2]: 9 + step} | lengths | {streams[-1]: 3}
        with stacking(chats.sess):
            chats.step(lengths)


def test_beams_are_forks_that_step_together(chats):
    chats.step({(root := chats.open()): 11})
    beams = [root]
    for parents in [0, 0, 0, 0], [0, 0, 2, 3], [1, 1, 1, 0], [0, 1, 2, 3], [3, 3, 0, 0]:
        beams = [chats.fork(beams[parent]) for parent in parents]
        with stacking(chats.sess):
            chats.step(dict.fromkeys(beams, 1))
    chats.step({root: 1, beams[0]: 1})


def test_a_bad_token_leaves_every_cache_as_it_was(chats):
    streams = [chats.open() for _ in range(3)]
    chats.step(dict(zip(streams, [4, 9, 6], strict=True)))
    chats.step(dict.fromkeys(streams, 1))
    before = [state_of(stream) for stream in streams]
    given = {s: chats.feeds(len(chats.tokens[s]), [t]) for s, t in zip(streams, [1, 5000, 2], strict=True)}
    with pytest.raises(hilt.errors.InvalidArgumentError, match=r"^stream 2 of 3: .*5000"):
        chats.sess.step_many(given)
    for stream, state in zip(streams, before, strict=True):
        assert_equal(state_of(stream), state)
    with stacking(chats.sess):
        chats.step(dict.fromkeys(streams, 1))


def test_neither_the_number_of_chats_nor_their_lengths_build_a_plan(chats):
    streams = [chats.open() for _ in range(12)]
    for length, stream in enumerate(streams, 2):
        chats.step({stream: length})
    for count in 1, 2:
        chats.step(dict.fromkeys(streams[:count], 1))
    built = chats.sess.stats().plans_built
    for count in 12, 3, 7, 1, 2:
        chats.step(dict.fromkeys(streams[-count:], 1))
    assert chats.sess.stats().plans_built == built


@pytest.mark.parametrize("rates", [[16000], [16000, 8000]], ids=["one_rate", "two_rates"])
def test_a_hundred_calls_to_silero(rates):
    samples, original = soundfile.read(fetch("speech"), dtype="float32")
    frames = {rate: vad.frames(soxr.resample(samples, original, rate), rate) for rate in rates}
    oracle, rng = onnxruntime.InferenceSession(fetch("silero_vad")), np.random.default_rng(0)
    with hilt.Session(hilt.load(fetch("silero_vad"))) as sess:
        calls, heard = {}, []
        for place, rate in enumerate(rates * (100 // len(rates))):
            initial = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(rate, np.int64)}
            stream = sess.stream("output", {"state": "stateN"}, initial)
            calls[stream] = initial, iter(np.roll(frames[rate], 7 * place, axis=0))
        for share in [1, 1, 0.5, 0.9, 0.1] * 4:
            given = {
                stream: {"input": next(own)} for stream, (_, own) in calls.items() if rng.random() < share
            }
            with stacking(sess):
                results = sess.step_many(given)
            for stream, probability in results.items():
                feeds = calls[stream][0]
                wanted, feeds["state"] = oracle.run(["output", "stateN"], feeds | given[stream])
                np.testing.assert_allclose(probability, wanted, atol=1e-4, strict=True)
                heard.append(wanted)
        for stream, (feeds, _) in calls.items():
            close(stream.state["state"].numpy(), feeds["state"])
    assert np.ptp(heard) > 0.9
