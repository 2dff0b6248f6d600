"""What a plan is said to be."""

import numpy as np
import pytest
import tiny_decoder
from faults import small_model
from onnx import helper
from samples import uniform

import hilt
from hilt import debug


@pytest.fixture
def decoder():
    with hilt.Session(hilt.load(tiny_decoder.model().SerializeToString())) as sess:
        yield sess


def softmax(x):
    powers = hilt.exp(x - hilt.reduce_max(x, -1, keepdims=True), name="powers")
    return powers, hilt.divide(powers, hilt.reduce_sum(powers, -1, keepdims=True), name="shares")


def test_a_kernel_has_its_ops_and_its_sizes(sess, device, capsys):
    x = hilt.placeholder(hilt.float32, [None, 64], name="x")
    product = hilt.matmul(x, uniform([64, 32]), name="product")
    y = hilt.tanh(hilt.add(product, uniform([32]), name="biased"), name="y")
    plan = debug.explain(sess, y, {x: uniform([5, 64])})
    [kernel] = plan.kernels
    assert (kernel.name, kernel.nodes) == ("matmul, bias, tanh", ("product", "biased", "y"))
    weights = "packed " * (device == "cpu") + "float32[64, 32]"
    assert kernel.operands == ("float32[5, 64]", weights, "float32[32]")
    assert (kernel.result, kernel.sizes, kernel.device) == ("float32[5, 32]", "[x:0[0], 32]", f"{device}:0")
    assert (plan.sizes, plan.refusals) == ({"x:0[0]": 5}, ())
    assert capsys.readouterr().out == f"{plan}\n"


def test_it_lists_the_kernels_that_a_run_has(sess):
    x = hilt.placeholder(hilt.float32, [None, 40])
    y, feeds = hilt.reduce_sum(softmax(x @ uniform([40, 40]))[1] * x, 0), {x: uniform([7, 40])}
    timed = {row.nodes for row in debug.profile(sess, y, feeds).rows}
    assert {kernel.nodes for kernel in debug.explain(sess, y, feeds).kernels} == timed


def test_a_near_miss_says_why():
    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, [2, 8])
        powers, y = softmax(x)
        other = hilt.negative(powers, name="other")
    sess = hilt.Session(graph)

    def reasons(*fetches):
        return [(each.fusion, each.node, each.reason) for each in debug.explain(sess, fetches).refusals]

    assert reasons(y) == []
    assert reasons(y, powers) == [("softmax", "shares", 'the result of "powers" is fetched')]
    assert reasons(y, other) == [("softmax", "shares", 'the result of "powers" is also read by "other"')]


def test_nothing_is_run(sess):
    count, queue = hilt.Variable(1.0), hilt.FIFOQueue(1, hilt.float32, [[]])
    sess.run(count.initializer)
    plan = debug.explain(sess, count.assign_add(queue.dequeue() * 2))
    assert [kernel.name for kernel in plan.kernels].count("mul") == 1
    assert sess.run([count, queue.size()]) == [1, 0]


def test_it_looks_into_loops_and_branches(sess):
    x = hilt.placeholder(hilt.float32, [4])
    grown = hilt.while_loop(lambda v: hilt.reduce_sum(v) < 9, lambda v: [hilt.exp(v)], [x])[0]
    y = hilt.cond(grown[0] > 1, lambda: hilt.sin(grown), lambda: hilt.cos(grown))
    listed = [(kernel.depth, kernel.name) for kernel in debug.explain(sess, y, {x: np.ones(4)}).kernels]
    for head, body in [("loop", "exp"), ("if true", "sin"), ("if false", "cos")]:
        assert listed[listed.index((0, head)) + 1] == (1, body)


def test_sizes_have_the_names_that_the_file_gives_them(decoder):
    plan = debug.explain(decoder, "logits", tiny_decoder.feeds(0, [1, 2, 3]) | tiny_decoder.EMPTY)
    assert (plan.sizes["b"], plan.sizes["n"]) == (1, 3)
    assert (plan.kernels[-1].result, plan.kernels[-1].sizes) == ("float32[1, 3, 50]", "[b, n, 50]")


def test_inputs_may_be_left_out(decoder):
    fed = debug.explain(decoder, "logits", tiny_decoder.feeds(3, [1, 2]) | tiny_decoder.EMPTY)
    plan = debug.explain(decoder, "logits")
    assert plan.kernels[-1].result == "float32[b, n, 50]"
    for name in ("attention", "rotary", "normalize", "matmul", "matmul, add"):
        counts = {[kernel.name for kernel in each.kernels].count(name) for each in (fed, plan)}
        assert len(counts) == 1 and counts != {0}, name


def test_feeds_that_would_fail_name_their_node(sess):
    a, b = hilt.placeholder(hilt.float32, [None]), hilt.placeholder(hilt.float32, name="b")
    y = hilt.add(a, b, name="sum")
    with pytest.raises(hilt.errors.InvalidArgumentError, match=r'"sum".*incompatible shapes'):
        debug.explain(sess, y, {a: [1, 2], b: [1, 2, 3]})
    with pytest.raises(hilt.errors.InvalidArgumentError, match="must be fed"):
        debug.explain(sess, y)


def test_names_stay_text():
    odd = "a\x1b[2J\nb"
    model = small_model([helper.make_node("Log", ["x"], ["y"], odd)], ["x"], ["y"])
    text = str(debug.explain(hilt.Session(hilt.load(model)), "y", {"x": np.ones(3, np.float32)}))
    assert "a\\x1b[2J\\nb" in text and "\x1b" not in text
