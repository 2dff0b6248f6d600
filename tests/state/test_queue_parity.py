"""Queues give TensorFlow's values and error classes."""

import random
from functools import partial

import numpy as np
import pytest
from parity import attempt, check


def components(tf, sess):
    queue = tf.FIFOQueue(9, [tf.int64, tf.float32, tf.string], shapes=[[], [2], []])
    sess.run(queue.enqueue((1, [1, 2], "a")))
    sess.run(queue.enqueue_many(([2, 3, 4, 5], np.arange(8.0).reshape(4, 2), ["b", "", "d\0e", "f"])))
    for take in [queue.dequeue_many(0), queue.dequeue_many(2), queue.dequeue(), queue.dequeue_up_to(2)]:
        yield [tensor.shape.as_list() for tensor in take], sess.run(take), sess.run(queue.size())


def names(tf, sess):
    queue = tf.FIFOQueue(9, [tf.int32, tf.float64], shapes=[[], [1]], names=["z", "a"], name="named")
    sess.run(queue.enqueue({"a": [0.1], "z": 1}))
    sess.run(queue.enqueue_many({"z": [2, 3], "a": [[0.2], [0.3]]}))
    yield sess.run(queue.dequeue()), sess.run(queue.dequeue_many(2))
    yield queue.name, queue.names, [dtype.name for dtype in queue.dtypes], queue.size().name


def no_shapes(tf, sess):
    queue, x = tf.FIFOQueue(-1, tf.int32), tf.placeholder(tf.int32)
    for value in [1, [[2, 3]], np.zeros((0, 2))]:
        sess.run(queue.enqueue(x), {x: value})
    sess.run(queue.enqueue_many(x), {x: [[4], [5]]})
    yield attempt(sess.run, queue.dequeue_many(1)), attempt(sess.run, queue.dequeue_up_to(1))
    yield [sess.run(queue.dequeue()) for _ in range(5)]


def wrong_shapes(tf, sess):
    queue = tf.FIFOQueue(9, [tf.int32, tf.int32], shapes=[[], [2]])
    x, y, n = (tf.placeholder(tf.int32) for _ in range(3))
    for put, first, second in [
        (queue.enqueue, [1], [1, 2]),
        (queue.enqueue, 1, [1, 2, 3]),
        (queue.enqueue_many, [1, 2], [[1, 2]]),
        (queue.enqueue_many, [1], [[1, 2, 3]]),
        (queue.enqueue_many, [], np.zeros((0, 2))),
    ]:
        yield attempt(sess.run, put([x, y]), {x: first, y: second}), sess.run(queue.size())
    yield [attempt(sess.run, take(n), {n: -1}) for take in (queue.dequeue_many, queue.dequeue_up_to)]


def closing(tf, sess):
    queue = tf.FIFOQueue(9, tf.int32, shapes=[[]])
    sess.run(queue.enqueue_many([[1, 2, 3]]))
    fetches = [queue.is_closed(), queue.close(), queue.is_closed(), queue.close(), queue.close(True)]
    fetches += [queue.enqueue(4), queue.enqueue_many([[4]]), queue.enqueue_many(np.zeros(0, np.int32))]
    fetches += [queue.dequeue_many(4), queue.size(), queue.dequeue(), queue.dequeue_up_to(5), queue.dequeue()]
    fetches += [take(n) for take in (queue.dequeue_many, queue.dequeue_up_to) for n in (0, 1)]
    yield [attempt(sess.run, fetch) for fetch in fetches]


def timeouts(tf, sess):
    queue, soon = tf.FIFOQueue(2, tf.int32, shapes=[[]]), tf.RunOptions(timeout_in_ms=100)
    yield attempt(sess.run, queue.dequeue(), options=soon)
    sess.run(queue.enqueue_many([[1, 2]]))
    yield attempt(sess.run, queue.enqueue(3), options=soon)
    yield sess.run(queue.dequeue_many(2)), sess.run(queue.size())


def batches_larger_than_the_capacity(tf, sess):
    queue = tf.FIFOQueue(2, tf.int32, shapes=[[]])
    yield sess.run([queue.dequeue_many(7), queue.enqueue_many(np.arange(9, dtype=np.int32))])
    yield sess.run(queue.size()), sess.run(queue.dequeue_up_to(2))


def shared_names(tf, sess):
    for capacity, dtype, shapes in [(2, tf.int32, [[]]), (3, tf.int32, [[]]), (2, tf.int64, [[]])] * 2:
        queue = tf.FIFOQueue(capacity, dtype, shapes, shared_name="q")
        yield attempt(sess.run, queue.enqueue(1)), attempt(sess.run, queue.size())
    yield attempt(sess.run, tf.FIFOQueue(2, tf.int32, [[1]], shared_name="q").size())


def only_what_is_needed_runs(tf, sess):
    queue, pick = tf.FIFOQueue(9, tf.int32, shapes=[[]]), tf.placeholder(tf.bool, [])
    sess.run(queue.enqueue_many([[1, 2, 3, 4]]))
    x = queue.dequeue()
    chosen = tf.cond(pick, queue.dequeue, lambda: tf.constant(0))
    yield sess.run([x, x + x]), sess.run(x + 1, {x: 10}), sess.run(x.op), sess.run(queue.size())
    yield [(sess.run(chosen, {pick: each}), sess.run(queue.size())) for each in (False, True)]


@pytest.mark.parametrize(
    "program",
    [
        components,
        names,
        no_shapes,
        wrong_shapes,
        closing,
        timeouts,
        batches_larger_than_the_capacity,
        shared_names,
        only_what_is_needed_runs,
    ],
)
def test_a_program(program):
    check(program)


def random_ops(seed, tf, sess):
    rng, queue = random.Random(seed), tf.FIFOQueue(-1, tf.int32, shapes=[[2]])
    x, n = tf.placeholder(tf.int32, [None, 2]), tf.placeholder(tf.int32, [])
    put, size = queue.enqueue_many(x), queue.size()
    takes = [queue.dequeue(), queue.dequeue_many(n), queue.dequeue_up_to(n)]
    for turn in range(100):
        count = rng.randrange(4)
        if turn == 70:
            sess.run(queue.close(seed % 2 == 0))
        if turn < 70 and sess.run(size) < 3:
            sess.run(put, {x: np.arange(6).reshape(3, 2) + 10 * turn})
        fetch = rng.choice([put, put, *takes])
        yield attempt(sess.run, fetch, {x: np.full((count, 2), -turn), n: count}), sess.run(size)


@pytest.mark.parametrize("seed", range(4))
def test_random_ops(seed):
    check(partial(random_ops, seed))
