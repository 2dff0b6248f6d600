"""A read sees each write that its op comes after, by whichever input."""

import pytest
import tensorflow as tf
from tf_graphs import Run, check_program, new_graph, v1

import hilt


def after(*writes):
    return tf.control_dependencies(writes)


def constant_operand(x, w):
    with after(v1.assign_add(w, x)):
        return w * 2, tf.matmul(w[None], tf.eye(2)), tf.gather(w, [1, 0])


def scatter(x, w):
    with after(v1.assign_add(w, x)):
        return v1.scatter_add(w, [0], [100.0]) * 1


def scatter_of_a_new_value(x, w):
    return v1.scatter_update(w, [0], (v1.assign_add(w, x) * 2)[:1]) * 1


def assignment_to_another(x, w):
    other = v1.Variable([0.0, 0.0], use_resource=False)
    with after(v1.assign_add(w, x)):
        return v1.assign(other, w) * 1


def in_a_branch(x, w):
    def taken():
        with after(v1.assign_add(w, x)):
            return w * 2

    return tf.cond(x[0] > 0, taken, lambda: x)


def in_a_loop(x, w):
    def body(i, total):
        with after(v1.assign_add(w, x)):
            return i + 1, total + w

    return tf.while_loop(lambda i, _: i < 3, body, [0, x], parallel_iterations=1)


def in_a_loops_condition(x, w):
    def body(i):
        with after(v1.assign_add(w, [1.0, 1.0])):
            return [i + 1]

    return tf.while_loop(
        lambda i: (w[0] < 5 + tf.cast(i * 0, "float32")) & (i < 99), body, [0], parallel_iterations=1
    )


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        constant_operand,
        scatter,
        scatter_of_a_new_value,
        assignment_to_another,
        in_a_branch,
        in_a_loop,
        in_a_loops_condition,
    ],
)
def test_reads_follow_writes(fn, resource):
    def program():
        x, w = v1.placeholder("float32", [2]), v1.Variable([1.0, 2.0], use_resource=resource)
        results = tf.nest.flatten(fn(x, w))
        yield from [
            Run(w.initializer),
            Run(results, {x: [10, 20]}),
            Run(results, {x: [1, 1]}),
            Run(w.value()),
        ]

    check_program(program)


def test_a_call_follows_a_write():
    def program():
        w = v1.Variable([1.0, 2.0], use_resource=True)
        scaled = tf.function(lambda factor: w * factor, autograph=False)
        with after(w.assign_add([10, 20], read_value=False)):
            result = scaled(tf.constant(2.0))
        yield from [Run(w.initializer), Run(result)]

    check_program(program)


def test_a_fed_snapshot_holds_behind_an_assertion():
    def program():
        x, w = v1.placeholder("float32", [2]), v1.Variable([1.0, 2.0], use_resource=False)
        with after(tf.debugging.assert_positive(x)):
            result = w * x
        yield from [Run(w.initializer), Run(result, {x: [10, 20], w.value(): [5, 5]})]

    check_program(program)


def test_an_array_has_the_writes_that_ran_before():
    def program():
        x = v1.placeholder("float32", [2])
        blank = tf.TensorArray("float32", 0, dynamic_size=True)
        first = blank.write(0, x)
        with after(first.flow):
            result = blank.write(1, x * 2).stack()
        yield Run(result, {x: [1, 2]})

    check_program(program)


def test_two_writes_to_one_flow_are_refused():
    with new_graph(False) as graph:
        blank = tf.TensorArray("float32", 2)
        first, second = blank.write(0, 1.0), blank.write(1, 2.0)
        with after(first.flow):
            second.stack()
    (lacking,) = hilt.load(graph.as_graph_def().SerializeToString()).unsupported_ops()
    assert "two writes to one flow" in lacking
