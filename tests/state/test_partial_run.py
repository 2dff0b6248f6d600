"""One run in several parts."""

import numpy as np
import pytest
from parity import attempt, check

import hilt
from hilt.compat import v1
from hilt.errors import InvalidArgumentError


@pytest.fixture
def sess():
    with v1.Session(graph=hilt.Graph()) as session:
        yield session


def placeholders(count, tf=v1):
    return [tf.placeholder(tf.float32, []) for _ in range(count)]


def interleaved(tf, sess):
    a, b, c = placeholders(3, tf)
    first = a + b
    second = first * c
    runs = [sess.partial_run_setup([first, second], [a, b, c]) for _ in range(2)]
    yield [sess.partial_run(run, {"sum": first}, {a: i, b: 2}) for i, run in enumerate(runs)]
    yield [sess.partial_run(run, second.name, {c.name: 10}) for run in runs]
    yield attempt(sess.partial_run, runs[0], second)


def misuse(tf, sess):
    a, b, c = placeholders(3, tf)
    first, second, other = a + 1, a * b, a - 1
    for fetch, feeds in [
        (first, {}),
        (second, {a: 1, b: 1}),
        (second, {}),
        (second, {b: 1, c: 1}),
        (other, {}),
    ]:
        run = sess.partial_run_setup([first, second], [a, b])
        yield sess.partial_run(run, first, {a: 1}), attempt(sess.partial_run, run, fetch, feeds)


@pytest.mark.parametrize("program", [interleaved, misuse])
def test_against_tensorflow(program):
    check(program)


def test_handles_as_feeds_and_fetches(sess):
    a, b = placeholders(2)
    first, second = v1.get_session_handle(a + 1), (a + 1) * b
    run = sess.partial_run_setup([first, hilt.keep(second)], [a, b])
    fed = sess.put(np.float32(2))
    handle = sess.partial_run(run, first, {a: fed})
    fed.delete()
    result = sess.partial_run(run, hilt.keep(second), {b: handle})
    assert (sess.stats().bytes_to_host, sess.stats().live_handles) == (0, 2)
    assert (handle.numpy(), result.numpy()) == (3, 9)


def test_a_later_part_reads_a_handle_from_an_earlier_one(sess):
    (a,) = placeholders(1)
    stored = v1.get_session_handle(a * 2)
    holder, tensor = v1.get_session_tensor(sess.run(stored, {a: 0}).handle, v1.float32)
    total = tensor + a
    run = sess.partial_run_setup([stored, total], [a, holder])
    handle = sess.partial_run(run, stored, {a: 5})
    assert sess.partial_run(run, total, {holder: handle.handle}) == 15


def test_arrays_of_an_earlier_part_may_be_changed(sess):
    x = v1.placeholder(v1.float32, [None])
    first = x + 1
    second, fed = first + x, np.ones(100_000, np.float32)
    run = sess.partial_run_setup([first, second], [x])
    sess.partial_run(run, first, {x: fed})[:] = 7
    fed[:] = 8
    assert set(sess.partial_run(run, second)) == {3}


def test_stateful_ops_run_once(sess):
    v, queue = v1.Variable(0.0), v1.FIFOQueue(9, [v1.float32] * 2, [[], []])
    sess.run([v.initializer, queue.enqueue_many([[1, 2], [3, 4]])])
    (left, right), noise, bump = queue.dequeue(), v1.random_uniform([]), v.assign_add(1)
    with v1.control_dependencies([bump]):
        first, second = [left + 0, noise + 0], [right + 0, noise * 1]
    run = sess.partial_run_setup([first, second, bump])
    one, drawn = sess.partial_run(run, first)
    assert [one, *sess.partial_run(run, second), sess.partial_run(run, bump)] == [1, 3, drawn, 1]
    assert sess.run([v, queue.size()]) == [1, 1]


@pytest.mark.parametrize("ending", ["finished", "abandoned", "failed"])
def test_nothing_stays_stored(sess, ending):
    x, index = v1.placeholder(v1.float32, [2]), v1.placeholder(v1.int32, [])
    doubled = x * 2
    with v1.control_dependencies([v1.get_session_handle(x)]):
        first, second = v1.reduce_sum(doubled), v1.gather(doubled, index)
    run = sess.partial_run_setup([first, second], [x, index])
    assert sess.partial_run(run, first, {x: [1, 2]}) == 6
    assert sess.stats().live_handles > 0
    if ending == "finished":
        assert sess.partial_run(run, second, {index: 1}) == 4
    elif ending == "failed":
        with pytest.raises(InvalidArgumentError):
            sess.partial_run(run, second, {index: 2})
    else:
        del run
    assert (sess.stats().live_handles, sess.stats().live_handle_bytes) == (0, 0)


def test_a_refused_part_can_be_tried_again(sess):
    a, b = placeholders(2)
    total = a + b
    run = sess.partial_run_setup(total, [a, b])
    for feeds in ({a: 1}, {a: 1, b: [1, 2]}):
        with pytest.raises(InvalidArgumentError):
            sess.partial_run(run, total, feeds)
    with v1.Session(graph=sess.graph) as other, pytest.raises(InvalidArgumentError, match="this session"):
        other.partial_run(run, total, {a: 1, b: 2})
    assert sess.partial_run(run, total, {a: 3, b: 4}) == 7


PLACES = {
    "plain": lambda f, x: f(x),
    "cond": lambda f, x: v1.cond(x > 0, lambda: f(x), lambda: x),
    "loop": lambda f, x: v1.while_loop(lambda i, y: i < 1, lambda i, y: [i + 1, f(y)], [0, x])[1],
    "function": lambda f, x: hilt.function(f)(x),
}


@pytest.mark.parametrize("place", PLACES)
def test_gradients_in_a_later_part_use_the_values_of_the_earlier(sess, place):
    (x, scale), w, queue = placeholders(2), hilt.Variable(3.0), v1.FIFOQueue(9, v1.float32, [[]])
    y = PLACES[place](lambda x: x * x * w * queue.dequeue(), x)
    gradients = v1.gradients(y, [x, w], scale)
    sess.run([w.initializer, queue.enqueue_many([[5, 7]])])
    run = sess.partial_run_setup([y, *gradients], [x, scale])
    assert sess.partial_run(run, y, {x: 2}) == 60
    sess.run(w.assign(100))
    assert sess.partial_run(run, gradients, {scale: 10}) == [600, 200]
    assert (sess.run(queue.size()), sess.stats().live_handles) == (1, 0)


def test_a_fed_variable_stays_fed_in_later_parts(sess):
    v = v1.Variable(1.0)
    first, second = v + 1, v.read_value() + 2
    sess.run(v.initializer)
    run = sess.partial_run_setup([first, second], [v])
    assert [sess.partial_run(run, first, {v: 10}), sess.partial_run(run, second), sess.run(v)] == [11, 12, 1]


def test_a_variable_that_is_yet_to_be_fed_cannot_be_read():
    with v1.Session(graph=hilt.Graph()) as sess:
        v = v1.Variable(1.0)
        first, second = v + 1, v + 2
        sess.run(v.initializer)
        with pytest.raises(hilt.errors.InvalidArgumentError):
            sess.partial_run(sess.partial_run_setup([first, second], [v]), first)
