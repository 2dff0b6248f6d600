"""TensorFlow 1 programs with variables give TensorFlow's values and error classes."""

from functools import partial

import numpy as np
import pytest
from parity import attempt, check


def counter(tf, sess, make):
    count = make(0, name="count")
    step = tf.assign_add(count, 2)
    yield attempt(sess.run, count), attempt(sess.run, count + 1)
    tf.global_variables_initializer().run()
    yield [sess.run(step) for _ in range(3)], count.eval(), sess.run([step, step])
    yield sess.run(tf.assign_sub(count, 1)), sess.run(tf.assign(count, 20)), sess.run(count.initial_value)
    yield sess.run(count.initializer), count.eval()


def collections(tf, sess, make):
    make(1.0)
    with tf.name_scope("layer"):
        make([1.0], name="w")
        make([[1]], name="w", trainable=False)
    step = tf.train.get_or_create_global_step()
    yield step is tf.train.get_or_create_global_step(), sess.run(step.initial_value)
    for found in (tf.global_variables(), tf.trainable_variables(), tf.global_variables("layer")):
        yield [(v.name, v.op.name, v.shape.as_list()) for v in found]


def dependent_initial_values(tf, sess, make):
    x = tf.placeholder(tf.float32, [])
    first = make(x)
    second = make(first.initialized_value() * 2)
    yield attempt(sess.run, first.initializer)
    sess.run(tf.global_variables_initializer(), {x: 3})
    yield sess.run([first, second])
    sess.run(tf.assign(first, 5))
    sess.run(tf.variables_initializer([second]), {x: 0})
    yield sess.run([first, second])


def control_dependencies(tf, sess, make):
    a, b = make(1), make(10)
    with tf.control_dependencies([tf.assign(a, b + 1)]):
        inside = make(7)
        total = a.read_value() + b
    sess.run(tf.global_variables_initializer())
    yield sess.run([a, inside]), sess.run(total), sess.run(a)


def branches(tf, sess, make):
    v, up = make(0), tf.placeholder(tf.bool, [])
    step = tf.cond(up, lambda: tf.assign_add(v, 10) + 0, lambda: tf.assign_sub(v, 1) + 0)
    sess.run(v.initializer)
    yield [(sess.run(step, {up: each}), v.eval()) for each in (True, False, False, True)]


def loop(tf, sess, make):
    total = make(0)

    def body(i):
        with tf.control_dependencies([tf.assign_add(total, i)]):
            return i + 1

    n = tf.placeholder(tf.int32, [])
    done = tf.while_loop(lambda i: i < n, body, [0], parallel_iterations=1)
    sess.run(total.initializer)
    yield [(sess.run(done, {n: each}), total.eval()) for each in (5, 0, 3)]


def wrong_updates(tf, sess, make):
    v, x = make([1.0, 2.0]), tf.placeholder(tf.float32)
    sess.run(v.initializer)
    yield [attempt(sess.run, update(v, x), {x: [1, 2, 3]}) for update in (tf.assign_add, tf.assign_sub)]
    yield v.eval()


def strings_and_booleans(tf, sess, make):
    words, flag = make(["a", "b"]), make(False)
    sess.run(tf.global_variables_initializer())
    yield sess.run([words, flag])
    yield sess.run([tf.assign(words, ["", "cd"]), tf.assign(flag, tf.logical_not(flag))])


def handles_of_updates(tf, sess, make):
    v = make([1.0, 2.0])
    sess.run(v.initializer)
    handle = sess.run(tf.get_session_handle(v * 2))
    holder, tensor = tf.get_session_tensor(handle.handle, tf.float32)
    yield [sess.run(tf.assign_add(v, tensor), {holder: handle.handle}).copy() for _ in range(2)]
    yield handle.eval()


def regression_from_a_queue(tf, sess, make):
    queue, w, b = tf.FIFOQueue(-1, [tf.float32] * 2, [[2], []]), make([[0.0], [0.0]]), make(0.0)
    inputs = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    sess.run(queue.enqueue_many([inputs, inputs @ np.float32([2, -3]) + 1]))
    sess.run(queue.close())
    x, y = queue.dequeue_up_to(4)
    loss, count = (
        tf.reduce_mean(tf.square(tf.matmul(x, w)[:, 0] + b - y)),
        tf.train.get_or_create_global_step(),
    )
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, count)
    sess.run(tf.global_variables_initializer())
    yield [attempt(sess.run, [loss, step]) for _ in range(4)], sess.run([w, b, count])


EITHER = [
    counter,
    collections,
    control_dependencies,
    wrong_updates,
    strings_and_booleans,
    handles_of_updates,
    regression_from_a_queue,
]


# On several threads, TensorFlow's `initialized_value` races with the variable's own initialiser.
check_in_order = partial(check, inter_op_parallelism_threads=-1)


def check_with(program, use_resource):
    check_in_order(lambda tf, sess: program(tf, sess, partial(tf.Variable, use_resource=use_resource)), 1e-5)


# In TensorFlow 2, only reference variables have `initialized_value`, and only others change in control flow.
@pytest.mark.parametrize("program", [*EITHER, dependent_initial_values])
def test_with_reference_variables(program):
    check_with(program, use_resource=False)


@pytest.mark.parametrize("program", [*EITHER, branches, loop])
def test_with_resource_variables(program):
    check_with(program, use_resource=True)


def fetched_with_its_update(tf, sess):
    w, count = tf.Variable(1.0, use_resource=False), tf.Variable(0, False, use_resource=False)
    step = tf.train.GradientDescentOptimizer(0.25).minimize(w * w, count)
    sess.run(tf.global_variables_initializer())
    yield [sess.run([step, w, count]) for _ in range(2)]


def assigned_through_a_tensor(tf, sess):
    tf.Variable(1.0, name="w", use_resource=False)
    yield sess.run(tf.assign_add(tf.assign(sess.graph.get_tensor_by_name("w:0"), 2.0), 1.0))


@pytest.mark.parametrize("program", [fetched_with_its_update, assigned_through_a_tensor])
def test_what_only_reference_variables_do(program):
    check_in_order(program)
