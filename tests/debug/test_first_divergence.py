import sys

import numpy as np
import onnx
import pytest
from faults import OUTPUTS, floats_of_run, small_model, with_changed_weight
from onnx import helper
from samples import NAN, uniform

import hilt
from assets import fetch
from hilt.debug import first_divergence
from hilt.errors import InvalidArgumentError, UnavailableError

silero = pytest.mark.parametrize("name", ["silero_vad", "silero_vad_6_2"])
pytestmark = pytest.mark.filterwarnings("error")


@silero
@pytest.mark.parametrize("loudness", [0, 1, 1000])
def test_an_untouched_model_has_no_finding(name, speech, loudness):
    graph, feeds = hilt.load(fetch(name)), {**speech, "input": speech["input"] * loudness}
    cpu, wgpu = hilt.Session(graph), hilt.Session(graph, device="wgpu")
    for sess, against in [(cpu, wgpu), (wgpu, cpu), (cpu, "onnxruntime"), (wgpu, "onnxruntime")]:
        assert first_divergence(sess, OUTPUTS, feeds, against) is None
    assert cpu.stats().live_handles == wgpu.stats().live_handles == 0


@silero
def test_the_same_comparison_without_a_tolerance_finds_rounding(name, speech):
    report = first_divergence(
        hilt.Session(hilt.load(fetch(name))), OUTPUTS, speech, "onnxruntime", rtol=0, atol=0
    )
    assert report.output.max == pytest.approx(report.expected.max, rel=1e-4)


@silero
def test_a_changed_weight_is_reported_with_its_index(name, speech, tmp_path):
    arrays, sound = floats_of_run(name, speech, tmp_path), hilt.Session(hilt.load(fetch(name)))
    for seed in range(20):
        model, victim, index = with_changed_weight(name, arrays, seed)
        with hilt.Session(hilt.load(model)) as sess:
            report = first_divergence(sess, OUTPUTS, speech, sound if seed % 2 else arrays)
        assert (report.tensor, report.index) == (victim, index)


def test_with_activations_alone_a_changed_weight_is_reported_at_its_reader(speech, tmp_path):
    arrays = floats_of_run("silero_vad", speech, tmp_path)
    model, victim, _ = with_changed_weight("silero_vad", arrays, 0)
    graph = hilt.load(model)
    kept = {
        key: array for key, array in arrays.items() if graph.get_tensor_by_name(key).op.type != "Constant"
    }
    assert victim in first_divergence(hilt.Session(graph), OUTPUTS, speech, kept).inputs


def logistic_map(steps):
    """Chaotic: an error in the last place grows to the size of the values."""
    chain = [hilt.placeholder(hilt.float32, [8])]
    for _ in range(steps):
        chain.append(3.9 * chain[-1] * (1 - chain[-1]))
    return chain


def test_rounding_that_builds_up_is_told_from_a_wrong_op(sess):
    chain, exact = logistic_map(80), [uniform([8], "float64", 0.1, 0.9).astype("f").astype("d")]
    for _ in chain[1:]:
        exact.append(3.9 * exact[-1] * (1 - exact[-1]))
    feeds, arrays = {chain[0]: exact[0]}, dict(zip(chain, exact, strict=True))
    assert np.abs(sess.run(chain[-1], feeds) - exact[-1]).max() > 0.1
    assert first_divergence(sess, chain[-1], feeds, arrays) is None
    arrays[chain[50]] = exact[50] * 1.01
    assert first_divergence(sess, chain[-1], feeds, arrays).tensor == chain[50].name


def test_a_sum_that_cancels_is_no_finding(sess):
    values = uniform([20000], low=-1e4, high=1e4)
    values = np.concatenate([values, -values[::-1]])
    total = hilt.reduce_sum(x := hilt.placeholder(hilt.float32))
    assert first_divergence(sess, total, {x: values}, {total: 0.3}) is None
    assert first_divergence(sess, total, {x: values}, {total: 0.3}, rtol=1e-3).tensor == total.name
    assert first_divergence(sess, total, {x: values}, {total: 9000.0}).tensor == total.name


@pytest.mark.parametrize(
    ("ours", "same", "other"),
    [
        ([1.0, NAN], [1.0, NAN], [1.0, 2.0]),
        ([1.0, np.inf], [1.0, np.inf], [1.0, -np.inf]),
        ([1.0, -1e30], [1.0, -1e30], [1.1, -1e30]),
        ([1e-20, 2e-20], [1e-20, 2e-20], [1e-20, 3e-20]),
        ([1.0, 2.0], [1, 2], [[1.0, 2.0]]),
        (np.array([2**60]), np.array([2**60], np.uint64), [2**60 + 1]),
        ([True], [True], [False]),
        (["é"], ["é"], [b"e"]),
    ],
)
def test_what_counts_as_equal(sess, ours, same, other):
    y = hilt.identity(hilt.constant(ours))
    assert first_divergence(sess, y, None, {y.name: same}) is None
    assert first_divergence(sess, y, None, {y.name: other}).tensor == y.name


def test_draws_and_variables_on_two_devices(sess):
    v, other = hilt.Variable(hilt.ones([50]), name="v"), hilt.Session(sess.graph)
    update = v.assign_add(hilt.random.normal([50]))
    sess.run(v.initializer), other.run(v.initializer)
    assert first_divergence(sess, update, None, other) is None
    assert (sess.run(v) == 1).all() and (other.run(v) == 1).all()
    other.run(update)
    assert first_divergence(sess, update, None, other).tensor == update.name


def test_an_op_that_onnxruntime_lacks_is_not_passed_over_in_silence():
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=onnx.TensorProto.UINT16),
        helper.make_node("Pow", ["narrow", "narrow"], ["y"]),
    ]
    sess = hilt.Session(hilt.load(small_model(nodes, ["x"], ["y"])))
    with pytest.warns(RuntimeWarning, match="Pow is not compared"):
        assert first_divergence(sess, "y", {"x": [1, 2]}, "onnxruntime") is None


def test_a_comparison_of_nothing_is_refused(sess):
    x = hilt.placeholder(hilt.float32, name="x")
    y, unneeded = hilt.exp(x, name="grown"), x + 1
    for against, message in [
        ({"grwon:0": 1}, "grown:0"),
        ({}, "nothing"),
        ({x: 0.0, unneeded: 1}, "nothing"),
        ({y: [{}]}, "array of object"),
        ("onnxruntime", "ONNX model"),
        ("tensorflow", "expected a session"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            first_divergence(sess, y, {x: 0}, against)
    with pytest.raises(InvalidArgumentError, match="rtol"):
        first_divergence(sess, y, {x: 0}, {y: 1}, rtol=NAN)
    with pytest.warns(RuntimeWarning, match="1 of the arrays"):
        assert first_divergence(sess, y, {x: 0}, {y: 1, "other": 2}) is None
    assert sess.stats().live_handles == 0


def test_without_onnxruntime(speech, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnavailableError, match="pip install onnx onnxruntime"):
        first_divergence(hilt.Session(hilt.load(fetch("silero_vad"))), OUTPUTS, speech, "onnxruntime")


@pytest.mark.parametrize(
    ("op", "given", "wrong"),
    [
        (lambda x: hilt.cast(x, "int32"), [1, 2, 3], [0, 1, 2]),
        (hilt.floor, [1, 2, 3], [0.0, 1, 2]),
        (lambda x: hilt.equal(x, 1.0), [1, 1], [False, False]),
        (lambda x: hilt.add(x, [-65504, -65504, 0]), [0, 0, 0.1], [-65504, -65504, 0.11]),
        (lambda x: x * 2, [5e3, 1, 2], [1e4, 2, 4.01]),
    ],
)
def test_neither_a_step_nor_a_large_element_excuses_an_error(sess, op, given, wrong):
    y = op(x := hilt.placeholder(hilt.float32, [None]))
    assert first_divergence(sess, y, {x: given}, {y: wrong}).tensor == y.name


def test_a_correct_loop_is_no_finding(sess):
    weights, other = uniform((64, 64), low=-0.35, high=0.35), hilt.Session(sess.graph)

    def loop(step):
        return hilt.while_loop(lambda i, _: i < 100, lambda i, v: [i + 1, step(v)], [0, weights[:1]])[1]

    assert first_divergence(sess, loop(lambda v: hilt.tanh(v @ weights)), None, other) is None
    with pytest.warns(RuntimeWarning, match="its loop has state"):
        assert first_divergence(sess, loop(lambda v: v + hilt.random.normal([])), None, other) is None


def test_a_value_for_a_variables_handle_is_not_passed_over_in_silence():
    with hilt.Graph().as_default() as graph:
        variable = hilt.Variable([1.0, 2.0])
        y = variable * 2
    with hilt.Session(graph) as sess:
        sess.run(variable.initializer)
        for key in variable, variable.name:
            with pytest.warns(RuntimeWarning, match="is a handle"):
                first_divergence(sess, y, None, {key: [9.0, 9.0], y: [2.0, 4.0]})
