"""`while_loop` and `cond` against TensorFlow, and stopping a loop that never ends."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import hilt
from hilt import errors

Pair = collections.namedtuple("Pair", ["left", "right"])


def collatz(m, n):
    def step(x, count):
        return m.cond(m.equal(x % 2, 0), lambda: x // 2, lambda: 3 * x + 1), count + 1

    return m.while_loop(lambda x, _: x > 1, step, (n, m.constant(0)))


def nested_loops(m, n):
    def row(i, total):
        return i + 1, m.while_loop(lambda j, _: j < i, lambda j, t: (j + 1, t + i * j + n), (0, total))[1]

    return m.while_loop(lambda i, _: i < n, row, (m.constant(0), n))


def structures(m, n):
    def step(i, state):
        left, right = state["pair"]
        return [i + 1, {"pair": Pair(right, left + right), "last": left}]

    zero = m.constant(0)
    return m.while_loop(lambda i, _: i < n, step, [zero, {"pair": Pair(zero, zero + 1), "last": n}])


def growing(m, n):
    return m.while_loop(
        lambda x: m.shape(x)[0] < n,
        lambda x: [m.concat([x, x[-1:] * 2], 0)],
        [m.ones([1, 2])],
        [m.TensorShape([None, 2])],
    )


def limited(m, n):
    return m.while_loop(lambda x, y: x < 5, lambda x, y: (x + 1, y * 2), (n * 0, n), maximum_iterations=n)


def limited_single(m, n):
    return m.while_loop(lambda x: x < 50, lambda x: [x * 2 + 1], [n], maximum_iterations=3)


def other_dtypes(m, n):
    first = m.constant(0), m.constant("a"), m.constant("b"), m.constant(True)
    return m.while_loop(lambda i, *_: i < n, lambda i, a, b, flag: (i + 1, b, a, ~flag), first)


def loop_in_branch(m, n):
    return m.cond(n > 2, lambda: collatz(m, n), lambda: m.cond(n > 0, lambda: (n, -n), lambda: (n + 9, n)))


def guarded(m, n):
    """What would fail does not run, in a branch that is not taken or a loop that is not entered."""
    looped = m.while_loop(lambda x: x < n, lambda x: [x + 6 // n + 1], [n * 0])
    return m.cond(n > 0, lambda: {"q": 12 // n, "r": looped[0]}, lambda: {"r": n, "q": n - 1})


def run(form, fn, n):
    if form != "graph":
        return (hilt.function(fn) if form == "function" else fn)(hilt.constant(n))
    with hilt.Graph().as_default() as graph:
        fed = hilt.placeholder(hilt.int32, [])
        results = fn(fed)
    with hilt.Session(graph) as sess:
        return sess.run(results, {fed: n})


@pytest.mark.parametrize(
    "program",
    [
        collatz,
        nested_loops,
        structures,
        growing,
        limited,
        limited_single,
        other_dtypes,
        loop_in_branch,
        guarded,
    ],
)
def test_agrees_with_tensorflow(program):
    oracle = tf.function(lambda n: program(tf, n), autograph=False)
    for n in (0, 1, 7):
        expected = oracle(tf.constant(n))
        for form in ("eager", "function", "graph"):
            actual = run(form, lambda n: program(hilt, n), n)
            tf.nest.assert_same_structure(actual, expected, check_types=False)
            for got, want in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
                got = got.numpy() if isinstance(got, hilt.Tensor) else got
                np.testing.assert_array_equal(got, want.numpy(), form, strict=True)


REFUSED = {
    "shape changes": lambda: hilt.while_loop(
        lambda x: False, lambda x: [hilt.concat([x, x], 0)], [hilt.ones([1])]
    ),
    "dtype changes": lambda: hilt.while_loop(
        lambda x: False, lambda x: [hilt.cast(x, "int32")], [hilt.ones([1])]
    ),
    "count changes": lambda: hilt.while_loop(lambda x, y: False, lambda x, y: [x, y, x], [1, 2]),
    "breaks invariant": lambda: hilt.while_loop(lambda x: False, lambda x: [x], [hilt.ones([1])], [[2]]),
    "many conditions": lambda: hilt.while_loop(lambda x: x < 0, lambda x: [x], [hilt.ones([2])]),
    "number as condition": lambda: hilt.while_loop(lambda x: x, lambda x: [x], [hilt.zeros([])]),
    "many limits": lambda: hilt.while_loop(lambda x: x < 0, lambda x: [x], [1], maximum_iterations=[1, 2]),
    "branch dtypes": lambda: hilt.cond(
        hilt.constant(True), lambda: hilt.constant(1), lambda: hilt.constant(1.0)
    ),
    "branch nesting": lambda: hilt.cond(hilt.constant(True), lambda: (1, 2), lambda: 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with hilt.Graph().as_default(), pytest.raises(errors.InvalidArgumentError):
        REFUSED[name]()


def test_invariants_are_the_static_shapes():
    with hilt.Graph().as_default():
        assert growing(hilt, hilt.placeholder(hilt.int32, []))[0].shape.as_list() == [None, 2]


@pytest.mark.parametrize("entering", [False, True])
def test_shape_that_is_unknown_when_building_is_checked_when_running(entering):
    with hilt.Graph().as_default() as graph:
        fed, known = hilt.placeholder(hilt.float32, [None]), hilt.ones([2])
        first, following = (fed, known) if entering else (known, fed)
        _, last = hilt.while_loop(
            lambda i, _: i < int(not entering), lambda i, _: (i + 1, following), (0, first), ([], [2])
        )
        mean = hilt.reduce_mean(last)
    with hilt.Session(graph) as sess:
        assert sess.run(mean, {fed: [1, 3]}) == 2
        with pytest.raises(errors.InvalidArgumentError):
            sess.run(mean, {fed: [1, 2, 3]})


def test_tensor_from_a_loop_is_refused_outside():
    leaks = []
    with hilt.Graph().as_default():
        hilt.while_loop(lambda x: x < 3, lambda x: leaks.append(x + 1) or leaks, [0])
        with pytest.raises(TypeError, match="made in a traced function or loop"):
            leaks[0] + 1


def test_tensor_from_a_branch_not_taken_is_refused():
    def fn(taken):
        leaks = []
        hilt.cond(taken, lambda: leaks.append(hilt.constant(1) + 1), lambda: None)
        return leaks[0] + 1

    with pytest.raises(errors.InvalidArgumentError):
        hilt.function(fn)(hilt.constant(False))


def count_while(test, first):
    return hilt.while_loop(test, lambda i: [(i + 1) % 1000], [first])[0]


@pytest.mark.parametrize("nested", [False, True])
def test_timeout_stops_an_endless_loop(nested):
    with hilt.Graph().as_default() as graph:
        limit = hilt.placeholder(hilt.int32, [])
        if nested:
            (last,) = hilt.while_loop(lambda i: i < 1, lambda i: [count_while(lambda j: j < limit, i)], [0])
        else:
            last = count_while(lambda i: i < limit, 0)
    with hilt.Session(graph) as sess:
        with pytest.raises(errors.DeadlineExceededError):
            sess.run(last, {limit: 1000}, timeout=0.05)
        assert sess.run(last, {limit: 7}) == 7


def test_close_stops_an_endless_loop():
    with hilt.Graph().as_default() as graph:
        started = hilt.FIFOQueue(1, [hilt.int32])
        with hilt.control_dependencies([started.enqueue(0)]):
            last = count_while(lambda i: i >= 0, 0)
        signal = started.dequeue()
    with ThreadPoolExecutor(1) as pool:
        with hilt.Session(graph) as sess:
            running = pool.submit(sess.run, last, timeout=30)
            sess.run(signal, timeout=30)
        with pytest.raises(errors.CancelledError):
            running.result()
