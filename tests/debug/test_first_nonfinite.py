import numpy as np
import pytest
from faults import OUTPUTS, floats_of_run, with_nan
from samples import INF, NAN

import hilt
import hilt.compat.v1 as tf
from assets import fetch
from hilt.debug import first_nonfinite


def vector(name="x", dtype=hilt.float32):
    return hilt.placeholder(dtype, [None], name=name)


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_6_2"])
def test_a_nan_planted_in_silero_is_reported_where_it_was_planted(name, speech, tmp_path):
    arrays, found = floats_of_run(name, speech, tmp_path), set()
    assert first_nonfinite(hilt.Session(hilt.load(fetch(name))), OUTPUTS, speech) is None
    for seed in range(40):
        model, victim = with_nan(name, arrays, seed)
        with hilt.Session(hilt.load(model), device="cpu" if seed % 8 else "wgpu") as sess:
            report = first_nonfinite(sess, OUTPUTS, speech)
            # A few tensors are read only for their shapes.
            if all(np.isfinite(result).all() for result in sess.run(OUTPUTS, speech)):
                assert report is None
                continue
            assert (report.tensor, report.op_type, list(report.inputs)) == (victim, "Log", ["negative"])
            assert sess.stats().live_handles == 0
            found.add(victim)
    assert len(found) > 15


@pytest.mark.parametrize("dtype", [hilt.float16, hilt.bfloat16, hilt.float32, hilt.float64], ids=repr)
def test_the_report_describes_the_op_and_its_inputs(sess, dtype):
    x = vector(dtype=dtype)
    report = first_nonfinite(sess, {"y": hilt.tanh(hilt.sqrt(x, name="root"))}, {x: [4, -1, 0]})
    assert (report.tensor, report.node, report.op_type, report.index) == ("root:0", "root", "Sqrt", (1,))
    given = report.inputs["x:0"]
    assert (given.dtype, given.shape, given.min, given.max, given.mean) == (dtype.name, (3,), -1, 4, 1)
    assert (report.output.nans, report.output.infinities) == (1, 0)
    assert "Sqrt makes NaN at [1]" in str(report)


def test_a_mask_is_no_finding(sess):
    x, keep = vector(), hilt.placeholder(hilt.bool, [3])
    weights = hilt.nn.softmax(hilt.where(keep, hilt.exp(x, name="grown"), -INF), name="weights")
    assert first_nonfinite(sess, weights, {x: [1, 2, 3], keep: [False, True, True]}) is None
    assert first_nonfinite(sess, weights, {x: [1000, 2, 3], keep: [False, True, True]}) is None
    overflow = first_nonfinite(sess, weights, {x: [1, 2, 1000], keep: [False, True, True]})
    assert (overflow.tensor, overflow.index) == ("grown:0", (2,))
    assert first_nonfinite(sess, weights, {x: [1, 2, 3], keep: [False] * 3}).tensor == "weights:0"


def test_a_nan_that_is_discarded_is_not_blamed_for_another(sess):
    x = vector()
    safe = hilt.where(x > 0, hilt.log(x, name="harmless"), hilt.sqrt(x + 2, name="guilty"))
    assert first_nonfinite(sess, hilt.reduce_sum(safe), {x: [-1, 1]}) is None
    report = first_nonfinite(sess, hilt.reduce_sum(safe[::-1]), {x: [-1, 1, -3]})
    assert (report.tensor, report.index) == ("guilty:0", (2,))


def test_an_op_that_makes_its_own_nan_beside_one_that_it_is_given(sess):
    x = vector()
    assert first_nonfinite(sess, hilt.log(x, name="log")[1:], {x: [NAN, -1]}).tensor == "log:0"
    report = first_nonfinite(sess, hilt.log(x)[:1], {x: [NAN, -1]})
    assert (report.tensor, report.op_type, report.inputs) == ("x:0", "Placeholder", {})


def test_a_nan_is_traced_to_the_overflow_behind_it(sess):
    x = vector()
    grown = hilt.exp(x, name="grown")
    assert first_nonfinite(sess, grown / (1 + grown), {x: [1, 100]}).tensor == "grown:0"


def test_through_a_branch_and_a_loop(sess):
    x = hilt.placeholder(hilt.float32, [])
    root = hilt.sqrt(x, name="root")
    chosen = hilt.cond(x < 1, lambda: root + 1, lambda: x)
    _, y = hilt.while_loop(lambda i, _: i < 9, lambda i, v: [i + 1, v * v], [0, chosen])
    assert first_nonfinite(sess, y, {x: -1}).tensor == "root:0"
    assert first_nonfinite(sess, y, {x: 2}).tensor == y.name


def test_a_training_step_is_searched_and_taken_back(sess):
    w = hilt.Variable([0.0, 4.0])
    train = tf.train.GradientDescentOptimizer(0.1).minimize(hilt.reduce_sum(hilt.sqrt(w)))
    sess.run(w.initializer)
    report = first_nonfinite(sess, train)
    assert (report.output.infinities, "gradients" in report.node) == (1, True)
    assert sess.run(w).tolist() == [0, 4]


def test_through_a_variable(sess):
    x, v = vector(), hilt.Variable([1.0])
    sess.run(v.initializer)
    with hilt.control_dependencies([v.assign(hilt.log(x, name="log"))]):
        read = v.read_value()
    assert first_nonfinite(sess, read * 2, {x: [-1]}).tensor == "log:0"
    sess.run(read, {x: [-1]})
    assert first_nonfinite(sess, v * 2).reason.endswith("NaN at [0] in Variable.")
    assert first_nonfinite(sess, v * 2, {v: [NAN]}).reason == "A feed has NaN at [0]."


def test_ops_run_after_the_tensors_beside_them_as_in_a_plain_run(sess):
    w = hilt.Variable(1.0)
    step = hilt.group(w.assign_sub(w * 4))
    sess.run(w.initializer)
    assert first_nonfinite(sess, [step, hilt.log(w)]) is None
    assert first_nonfinite(sess, [step, hilt.exp(w * 100, name="grown")]).tensor == "grown:0"


def test_a_loop_blames_only_the_input_that_reaches_the_fetch(sess):
    x = hilt.placeholder(hilt.float32, [])
    start = [0, hilt.log(x, name="unrelated"), hilt.sqrt(x, name="guilty"), hilt.exp(x * -100, name="grown")]
    ends = hilt.while_loop(lambda i, *_: i < 2, lambda i, p, q, r: [i + 1, p + 1, q + 1, r - r], start)
    assert [first_nonfinite(sess, end, {x: -1}).tensor for end in ends[2:]] == ["guilty:0", "grown:0"]


def test_a_fetched_mask_does_not_hide_an_overflow(sess):
    x = vector()
    masked = x + hilt.constant([0, -INF], name="mask")
    assert first_nonfinite(sess, [masked, hilt.exp(x, name="grown")], {x: [1000, 1]}).tensor == "grown:0"
    assert first_nonfinite(sess, masked, {x: [1000, 1]}).tensor == "mask:0"


def test_through_a_queue(sess):
    x, queue = vector(), hilt.FIFOQueue(5, hilt.float32, name="queue")
    with hilt.control_dependencies([enqueue := queue.enqueue([hilt.log(x, name="log")])]):
        taken = queue.dequeue()
    assert first_nonfinite(sess, taken, {x: [-1, 1]}).tensor == "log:0"
    sess.run(enqueue, {x: [-1, 2]})
    assert first_nonfinite(sess, taken, {x: [-1, 1]}).reason.endswith("NaN at [0] in queue.")
