"""Bad input gets a typed error that names the cause, and the session stays usable."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError


def failure(sess, fetches, feeds=None):
    with pytest.raises(InvalidArgumentError) as caught:
        sess.run(fetches, feeds)
    return str(caught.value)


def has_shape(message, *sizes):
    return re.search(r"[\[(]" + ", ?".join(map(str, sizes)) + r",?[\])]", message)


def has_line(message, line):
    return re.search(rf"{re.escape(Path(__file__).name)}\D{{1,10}}{line}\b", message)


def this_line():
    return inspect.currentframe().f_back.f_lineno


@pytest.mark.parametrize("name", ["InvalidArgument", "DeadlineExceeded", "Cancelled", "Unavailable"])
def test_errors_are_op_errors(name):
    assert issubclass(getattr(hilt.errors, f"{name}Error"), hilt.errors.OpError)


def test_invalid_argument_is_a_value_error():
    assert issubclass(InvalidArgumentError, ValueError)


def test_a_missing_feed(sess):
    x, line = hilt.placeholder(hilt.float32, [2, 3], name="pixels"), this_line()
    y = hilt.reduce_sum(x)
    message = failure(sess, y)
    assert "pixels" in message
    assert "float32" in message
    assert has_shape(message, 2, 3)
    assert has_line(message, line)
    assert sess.run(y, {x: np.ones((2, 3))}) == 6


@pytest.mark.parametrize("as_handle", [False, True], ids=["array", "handle"])
@pytest.mark.parametrize("shape", [(3, 2), (6,), (2, 3, 1)], ids=str)
def test_a_feed_of_the_wrong_shape(sess, shape, as_handle):
    x = hilt.placeholder(hilt.float32, [2, 3], name="pixels")
    y = hilt.reduce_sum(x)
    value = np.ones(shape, np.float32)
    for _ in range(2):  # Before the plan exists, and after.
        message = failure(sess, y, {x: sess.put(value) if as_handle else value})
        assert "pixels" in message
        assert has_shape(message, 2, 3)
        assert has_shape(message, *shape)
        assert sess.run(y, {x: np.ones((2, 3))}) == 6


def test_a_feed_is_checked_against_an_inferred_shape(sess):
    inner = hilt.add(hilt.placeholder(hilt.int32, [None, 2]), 1, name="inner")
    assert "inner" in failure(sess, -inner, {inner: [[1, 2, 3]]})


def test_an_inexact_feed(sess):
    x = hilt.placeholder(hilt.int32, name="tokens")
    message = failure(sess, x + 1, {x: [1, 2.5]})
    assert "tokens" in message
    assert "int32" in message


def test_a_failing_op_is_described(sess):
    a, b = hilt.placeholder(hilt.float32, [None, None]), hilt.placeholder(hilt.float32, [None, None])
    with hilt.name_scope("layer"):
        product, line = hilt.matmul(a, b, name="project"), this_line()
    y = hilt.nn.relu(product + 1)
    message = failure(sess, y, {a: np.ones((2, 3)), b: np.ones((4, 5))})
    assert "layer/project" in message
    assert "MatMul" in message
    assert "float32" in message
    assert has_shape(message, 2, 3)
    assert has_shape(message, 4, 5)
    assert has_line(message, line)
    assert sess.run(y, {a: [[1, 2]], b: [[3], [4]]}).tolist() == [[12]]


def test_the_failing_op_of_an_elementwise_chain_is_the_one_named(sess):
    a, b = hilt.placeholder(hilt.float32, [None]), hilt.placeholder(hilt.float32, [None])
    scaled = a * 2
    culprit, line = scaled - b, this_line()
    message = failure(sess, hilt.tanh(culprit), {a: np.ones(3), b: np.ones(4)})
    assert culprit.op.name in message
    assert culprit.op.type in message
    assert has_shape(message, 3)
    assert has_shape(message, 4)
    assert has_line(message, line)


@pytest.mark.parametrize("index", [3, -77, 2**62])
def test_an_index_out_of_range(sess, index):
    i = hilt.placeholder(hilt.int64, [None])
    y, line = hilt.gather(hilt.constant([1.0, 2.0, 3.0]), i, name="lookup"), this_line()
    message = failure(sess, y, {i: [0, index]})
    for part in ("lookup", y.op.type, str(index), "float32", "int64"):
        assert part in message
    assert has_line(message, line)
    assert sess.run(y, {i: [2, 0]}).tolist() == [3, 1]


@pytest.mark.parametrize("shape", [[4, 2], [-1, -1], [-2, 3], [2**62, 2**62]], ids=str)
def test_an_impossible_reshape(sess, shape):
    sizes = hilt.placeholder(hilt.int64, [2])
    y = hilt.reshape(hilt.range(6), sizes, name="fold")
    assert "fold" in failure(sess, y, {sizes: shape})
    assert sess.run(y, {sizes: [-1, 3]}).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_misspelt_name_gets_near_matches(sess, graph):
    x = hilt.placeholder(hilt.int32, [], name="features")
    hilt.negative(x, name="logits")
    message = failure(sess, "logtis:0", {x: 1})
    assert "logtis" in message
    assert "logits" in message
    assert "features" not in message
    assert "features" in failure(sess, "logits:0", {"faetures:0": 1})
    assert "logits" in failure(sess, hilt.keep("logtis:0"), {x: 1})
    with pytest.raises(KeyError, match="logits"):
        graph.get_tensor_by_name("logtis:0")
    assert sess.run("logits:0", {"features:0": 1}) == -1


@pytest.mark.parametrize("name", ["", ":", "a:1", "a:-1", "a:x", "a:0:0", "a:" + "9" * 30, "é:0"])
def test_a_name_that_names_nothing(sess, name):
    hilt.constant(1, name="a")
    with pytest.raises(InvalidArgumentError):
        sess.run(name)
    assert sess.run("a:0") == 1


def test_a_tensor_of_another_graph(sess):
    ours = hilt.constant(1, name="a")
    with hilt.Graph().as_default():
        theirs = hilt.constant(2, name="a")
    assert sess.run(ours) == 1
    assert sess.run(ours, {ours: 3}) == 3
    with pytest.raises(ValueError, match="graph"):
        sess.run(theirs)
    with pytest.raises((TypeError, ValueError), match="graph"):
        sess.run(ours, {theirs: 3})


@pytest.mark.parametrize("make", [lambda x: x[:, None] + x, lambda x: hilt.broadcast_to(x, [20_000] * 2)])
def test_too_many_strings(sess, make):
    x = hilt.placeholder(hilt.string, [None])
    with pytest.raises(hilt.errors.ResourceExhaustedError):
        sess.run(make(x), {x: ["a"] * 20_000})


def test_feeding_an_op_by_name_suggests_its_tensor(sess):
    x = hilt.placeholder(hilt.int32, name="x")
    assert 'did you mean "x:0"' in failure(sess, x, {"x": 1})


def test_a_graph_tensor_is_no_feed(sess):
    x = hilt.placeholder(hilt.int32)
    assert "no value" in failure(sess, x, {x: x + 1})
