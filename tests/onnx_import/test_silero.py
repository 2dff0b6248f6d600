"""Every export of Silero VAD against onnxruntime, over a whole recording."""

import functools

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from onnx_oracle import declare, model, onnxruntime_session

import hilt
import vad
from assets import ASSETS, fetch

MAIN = ["silero_vad", "silero_vad_6_2"]
SEQUENCE = "silero_vad_sequence"
OTHERS = [name for name in ASSETS if name.startswith("silero") and name not in [*MAIN, SEQUENCE]]
main_models = pytest.mark.parametrize("name", MAIN)
rates = pytest.mark.parametrize("rate", [16000, 8000])


@functools.cache
def recording(rate, batch):
    """Frames as [steps, batch, samples]. Each row of a batch starts at another point of the recording."""
    samples, original = soundfile.read(fetch("speech"), dtype="float32")
    samples = soxr.resample(samples, original, rate)
    return np.concatenate(
        [vad.frames(np.roll(samples, row * 7 * rate), rate) for row in range(batch)], axis=1
    )


@functools.cache
def oracle(name):
    return onnxruntime_session(onnx.load(fetch(name)))


def initial(name, rate, batch):
    feeds = {"state": np.zeros((2, batch, 128), np.float32), "sr": np.array(rate, np.int64)}
    return {x.name: feeds[x.name] for x in oracle(name).get_inputs() if x.name in feeds}


@functools.cache
def expected(name, rate, batch):
    """onnxruntime's probabilities, and its last state."""
    feeds, probabilities = initial(name, rate, batch), []
    for frame in recording(rate, batch):
        probability, feeds["state"] = oracle(name).run(["output", "stateN"], {**feeds, "input": frame})
        probabilities.append(probability)
    assert np.ptp(probabilities) > 0.9  # There is both speech and silence.
    return np.stack(probabilities), feeds["state"]


def by_run(sess, feeds, frames):
    probabilities = []
    for frame in frames:
        probability, state = sess.run(["output", hilt.keep("stateN")], {**feeds, "input": frame})
        feeds = {**feeds, "state": state}
        probabilities.append(probability)
    return np.stack(probabilities), state


def by_step(sess, feeds, frames):
    stream = sess.stream("output", state={"state": "stateN"}, initial=feeds)
    return np.stack([stream.step({"input": frame}) for frame in frames]), stream.state["state"]


def by_scan(sess, feeds, frames):
    stream = sess.stream("output", state={"state": "stateN"}, initial=feeds)
    return stream.scan({"input": frames}), stream.state["state"]


def assert_close(actual, wanted, rtol=0.0, atol=1e-4):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=atol, equal_nan=False)


def assert_state_close(actual, wanted):
    """Cells that never forget add up their rounding errors over the whole recording."""
    assert_close(actual, wanted, rtol=1e-3, atol=1e-3)


def check(sess, name, rate, batch, drive):
    before = sess.stats().bytes_to_host
    probabilities, state = drive(sess, initial(name, rate, batch), recording(rate, batch))
    assert sess.stats().bytes_to_host - before == probabilities.nbytes
    wanted, wanted_state = expected(name, rate, batch)
    assert_close(probabilities, wanted)
    assert_state_close(state.numpy(), wanted_state)


@pytest.mark.parametrize("drive", [by_run, by_step, by_scan])
@pytest.mark.parametrize("batch", [1, 4])
@rates
@main_models
def test_the_whole_recording(name, rate, batch, drive):
    with hilt.Session(hilt.load(fetch(name))) as sess:
        check(sess, name, rate, batch, drive)
        assert (sess.stats().live_handles, sess.stats().host_fallbacks) == (0, 0)


@main_models
def test_one_session_serves_streams_of_every_rate_and_batch(name):
    kinds = [(16000, 1), (8000, 4), (16000, 4), (8000, 1)]
    with hilt.Session(hilt.load(fetch(name))) as sess:
        streams = [sess.stream("output", state={"state": "stateN"}, initial=initial(name, *k)) for k in kinds]
        for step in range(20):
            for stream, kind in zip(streams, kinds, strict=True):
                assert_close(stream.step({"input": recording(*kind)[step]}), expected(name, *kind)[0][step])


@pytest.mark.parametrize("name", OTHERS)
def test_other_exports(name):
    graph = hilt.load(fetch(name))
    assert graph.unsupported_ops() == []
    kinds = [(16000, 1)]
    if graph.inputs["input"].shape.as_list()[0] is None:
        kinds.append((8000 if name.endswith("op18") else 16000, 4))  # The rest have only the 16 kHz network.
    with hilt.Session(graph) as sess:
        for rate, batch in kinds:
            check(sess, name, rate, batch, by_step)


@pytest.mark.parametrize("chunk", [1000, 100])
def test_the_export_that_takes_many_frames_at_once(chunk):
    frames, zeros = recording(16000, 1)[:, 0], np.zeros((1, 1, 128), np.float32)
    wanted, h, c = oracle(SEQUENCE).run(
        ["speech_probs", "hn", "cn"], {"input": frames, "h": zeros, "c": zeros}
    )
    with hilt.Session(hilt.load(fetch(SEQUENCE))) as sess:
        stream = sess.stream("speech_probs", state={"h": "hn", "c": "cn"}, initial={"h": zeros, "c": zeros})
        found = [stream.step({"input": frames[i : i + chunk]}) for i in range(0, len(frames), chunk)]
        assert_close(np.concatenate(found), wanted)
        assert_state_close(stream.state["h"].numpy(), h)
        assert_state_close(stream.state["c"].numpy(), c)


def inside_the_if(name, rate):
    """A model of one branch's encoder alone, whose outputs are the encoder's activations."""
    whole = onnx.load(fetch(name)).graph
    (choice,) = (node for node in whole.node if node.op_type == "If")
    branch = onnx.helper.get_node_attr_value(choice, "then_branch" if rate == 16000 else "else_branch")
    relus = [i for i, node in enumerate(branch.node) if node.op_type == "Relu"][:4]
    nodes = [*(node for node in whole.node if node.op_type == "Constant"), *branch.node[: relus[-1] + 1]]
    initializers = {tensor.name: tensor for tensor in [*whole.initializer, *branch.initializer]}
    return model(
        nodes, whole.input, [declare(branch.node[i].output[0]) for i in relus], initializers, opset=16
    )


@rates
@main_models
def test_tensors_inside_the_if(name, rate):
    encoder = inside_the_if(name, rate)
    names = [output.name for output in encoder.graph.output]
    feeds = {**initial(name, rate, 4), "input": recording(rate, 4)[400]}
    wanted = onnxruntime_session(encoder).run(names, feeds) + oracle(name).run(["output"], feeds)
    other = 24000 - rate
    with hilt.Session(hilt.load(fetch(name))) as sess:
        for value, want in zip(sess.run([*names, "output"], feeds), wanted, strict=True):
            assert want.any()
            assert_close(value, want, rtol=1e-4)
        with pytest.raises(hilt.errors.InvalidArgumentError):
            sess.run(names[-1], {**initial(name, other, 4), "input": recording(other, 4)[400]})
        # With the encoder's result fed, the audio no longer matters.
        silent = {**feeds, "input": np.zeros_like(feeds["input"]), names[-1]: wanted[-2]}
        assert_close(sess.run("output", silent), wanted[-1])
