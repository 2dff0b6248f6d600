"""Running `cond`, and feeding and fetching the tensors inside its branches."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError


@pytest.fixture(params=["fed", "computed", "handle", "shape"])
def switch(request, sess):
    """A predicate from each kind of source; `feed(value)` gives the feeds that set it."""
    if request.param in ("fed", "handle"):
        source = pred = hilt.placeholder(hilt.bool, [])
        encode = bool if request.param == "fed" else lambda value: sess.put(np.array(value))
    else:
        source = hilt.placeholder(hilt.float32, [None])
        if request.param == "computed":
            pred, encode = hilt.reduce_sum(source) > 0, lambda value: np.full(5000, 1 if value else -1)
        else:
            pred, encode = hilt.shape(source)[0] > 1, lambda value: np.zeros(2 if value else 1)
    return SimpleNamespace(pred=pred, feed=lambda value: {source: encode(value)})


@pytest.fixture
def net(switch):
    """`x * 2 + 1` if the switch is on, else `x * 3 - 1`; the products are `doubled` and `tripled`."""
    net = SimpleNamespace(x=hilt.placeholder(hilt.int32, []))

    def then():
        net.doubled = net.x * 2
        return net.doubled + 1

    def otherwise():
        net.tripled = net.x * 3
        return net.tripled - 1

    net.y = hilt.cond(switch.pred, then, otherwise)
    return net


def test_each_run_takes_its_own_branch(sess, switch, net):
    got = [sess.run(net.y, {net.x: 10, **switch.feed(on)}) for on in (True, False, False, True, False)]
    assert got == [21, 29, 29, 21, 29]


def test_fetching_inside_the_branch_taken(sess, switch, net):
    assert sess.run(net.doubled, {net.x: 10, **switch.feed(True)}) == 20
    assert sess.run([net.y, net.tripled.name], {net.x: 10, **switch.feed(False)}) == [29, 30]
    assert sess.run(hilt.keep(net.tripled), {net.x: 10, **switch.feed(False)}).numpy() == 30


def test_fetching_from_the_branch_not_taken_raises(sess, switch, net):
    for fetches in (net.doubled, [net.y, net.doubled], hilt.keep(net.doubled), [net.doubled, net.tripled]):
        with pytest.raises(InvalidArgumentError, match=net.doubled.op.name):
            sess.run(fetches, {net.x: 10, **switch.feed(False)})
    assert sess.run([net.y, net.doubled], {net.x: 10, **switch.feed(True)}) == [21, 20]


def test_feeding_inside_a_branch(sess, switch, net):
    for value in (100, sess.put(np.int32(100))):
        assert sess.run(net.y, {net.x: 10, net.doubled: value, **switch.feed(True)}) == 101
        assert sess.run(net.y, {net.x: 10, net.doubled: value, **switch.feed(False)}) == 29
    assert sess.run(net.y, {net.doubled: 1, net.tripled: 1, **switch.feed(False)}) == 0


def test_feeding_the_result_skips_the_cond(sess, net):
    assert sess.run(net.y + 1, {net.y: 5}) == 6


def test_the_branch_not_taken_does_not_run(sess, switch):
    i = hilt.placeholder(hilt.int32, [])
    y = hilt.cond(switch.pred, lambda: hilt.gather([1, 2], i), lambda: -i)
    assert sess.run(y, {i: 9, **switch.feed(False)}) == -9
    with pytest.raises(InvalidArgumentError):
        sess.run(y, {i: 9, **switch.feed(True)})
    assert sess.run(y, {i: 1, **switch.feed(True)}) == 2


def test_a_failing_constant_in_the_branch_not_taken_is_harmless(sess, switch):
    y = hilt.cond(switch.pred, lambda: hilt.gather([1, 2], hilt.constant(2) + 3), lambda: hilt.constant(7))
    assert sess.run(y, switch.feed(False)) == 7
    with pytest.raises(InvalidArgumentError):
        sess.run(y, switch.feed(True))


def test_branches_return_several_tensors_of_different_sizes(sess, switch):
    x = hilt.constant([1, 2, 3])
    ys = hilt.cond(switch.pred, lambda: (x, x[:1]), lambda: (x[1:], hilt.concat([x, x], 0)))
    assert [y.tolist() for y in sess.run(ys, switch.feed(True))] == [[1, 2, 3], [1]]
    assert [y.tolist() for y in sess.run(ys, switch.feed(False))] == [[2, 3], [1, 2, 3, 1, 2, 3]]


def test_a_feed_passed_through_a_branch_is_not_aliased(sess, switch):
    x = hilt.placeholder(hilt.float32, [None])
    y = hilt.cond(switch.pred, lambda: x, lambda: -x)
    value = np.ones(4096, np.float32)
    fetched, kept = sess.run([y, hilt.keep(y)], {x: value, **switch.feed(True)})
    value[:] = 0
    assert (fetched.sum(), kept.numpy().sum()) == (4096, 4096)


def test_a_random_tensor_inside_a_branch_is_drawn_once(sess, switch):
    inner = []

    def then():
        inner.append(hilt.random.uniform([32]))
        return inner[0] * 2

    y = hilt.cond(switch.pred, then, lambda: hilt.zeros([32]))
    draws = set()
    for _ in range(3):
        noise, result = sess.run([inner[0], y], switch.feed(True))
        assert result.tolist() == (noise * 2).tolist()
        draws.add(noise.tobytes())
    assert len(draws) == 3


def test_nested_conds(sess, switch):
    x = hilt.placeholder(hilt.int32, [])
    inner = []

    def innermost():
        inner.append(x * 10)
        return inner[0] + 1

    y = hilt.cond(switch.pred, lambda: hilt.cond(x > 0, innermost, lambda: -x), lambda: x)
    assert sess.run([y, inner[0]], {x: 2, **switch.feed(True)}) == [21, 20]
    assert sess.run(y, {x: 2, inner[0]: 50, **switch.feed(True)}) == 51
    for on, value, expected in [(True, -2, 2), (False, 2, 2), (False, -2, -2)]:
        assert sess.run(y, {x: value, **switch.feed(on)}) == expected
        with pytest.raises(InvalidArgumentError):
            sess.run(inner[0], {x: value, **switch.feed(on)})


def test_a_constant_predicate_can_be_fed(sess):
    pred = hilt.constant(True)
    y = hilt.cond(pred, lambda: hilt.constant(1), lambda: hilt.constant(2))
    assert [sess.run(y), sess.run(y, {pred: False}), sess.run(y, {pred: True})] == [1, 2, 1]


def test_many_conds_with_fed_predicates(sess):
    bits = [hilt.placeholder(hilt.bool, []) for _ in range(24)]
    y = hilt.constant(0)
    for bit in reversed(bits):
        y = hilt.cond(bit, lambda y=y: y * 2 + 1, lambda y=y: y * 2)
    for number in random.Random(0).sample(range(1 << 24), 150):
        assert sess.run(y, {bit: bool(number >> i & 1) for i, bit in enumerate(bits)}) == number


def test_many_conds_that_each_decide_the_next(sess):
    x = y = hilt.placeholder(hilt.int64, [])
    expected = np.arange(1, 60)
    for _ in range(40):
        y = hilt.cond(hilt.equal(y % 2, 0), lambda y=y: y // 2, lambda y=y: y * 3 + 1)
        expected = np.where(expected % 2 == 0, expected // 2, expected * 3 + 1)
    assert [sess.run(y, {x: start}) for start in range(1, 60)] == expected.tolist()


def test_a_missing_feed_fails_only_the_branch_that_uses_it(sess, switch):
    outer = hilt.placeholder(hilt.int32, [], name="unfed") + 1
    with hilt.control_dependencies([outer]):
        waiting = hilt.no_op()

    def nested():
        return hilt.cond(hilt.random.uniform([]) < 2, lambda: outer * 2, lambda: 0)

    def controlled():
        with hilt.control_dependencies([waiting]):
            return hilt.constant(3)

    for otherwise in (lambda: outer, nested, controlled):
        y = hilt.cond(switch.pred, lambda: hilt.constant(1), otherwise)
        assert sess.run(y, switch.feed(True)) == 1
        with pytest.raises(InvalidArgumentError, match="unfed"):
            sess.run(y, switch.feed(False))


def test_a_fed_constant_changes_the_shape_that_a_branch_gives(sess, switch):
    sizes, values = hilt.constant([2, 3]), hilt.range(6)
    y = hilt.cond(switch.pred, lambda: hilt.reshape(values, sizes), lambda: hilt.reshape(-values, sizes))
    got = sess.run([hilt.shape(y), hilt.transpose(y)], {sizes: [3, 2], **switch.feed(True)})
    assert [each.tolist() for each in got] == [[3, 2], [[0, 2, 4], [1, 3, 5]]]
