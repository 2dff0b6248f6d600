"""Variables, queues and session handles in a GraphDef, over a sequence of runs."""

import numpy as np
import pytest
import tensorflow as tf
from samples import array, assert_same, data, nonzero
from tf_graphs import CONFIG, INDICES, Run, apply, check_program, each, new_graph, raw, v1

import hilt

X = data((4, 3))
INVALID, UNSET = "InvalidArgumentError", "FailedPreconditionError"


def variable(value, resource, **options):
    return v1.Variable(value, use_resource=resource, **options)


def initialisation(resource):
    first = variable(X, resource)
    # TensorFlow rewrites an initial value that reads a variable into a cond on whether that is initialised.
    second = variable(first * 2, resource)
    ready = [v1.is_variable_initialized(v) for v in (first, second)]
    yield from [Run(ready), Run(first.value(), raises=UNSET)]
    yield from [Run(first.initializer), Run(ready), Run(second.initializer), Run(ready)]
    yield from [
        Run(second.value()),
        Run(v1.assign_add(first, X)),
        Run(second.initializer),
        Run(second.value()),
    ]


def assignments(resource):
    for dtype in "float32", "float64", "int32", "int64", "bool", "string":
        v, x = variable(data((2, 3), dtype), resource), v1.placeholder(dtype)
        yield Run(v.initializer)
        for assign in [v1.assign, v1.assign_add, v1.assign_sub][: 1 if dtype in ("bool", "string") else 3]:
            update = assign(v, x)
            yield from [Run(update, {x: data((2, 3), dtype, 1)}), Run(update.op, {x: data((2, 3), dtype, 2)})]
            yield Run(v.value())


def changes_of_shape(resource):
    x = v1.placeholder("float32")
    v = variable(x, resource, validate_shape=False, shape=tf.TensorShape(None))
    shapes = [apply("VariableShape", v.handle, out_type=t) for t in INDICES] if resource else tf.shape(v)
    for value in X, X[0], X[:0]:
        yield from [Run(v.initializer, {x: value}), Run([v.value(), shapes])]
    fixed = variable(X, resource)
    yield from [Run(fixed.initializer), Run(v1.assign_add(fixed, x), {x: X[0]}, INVALID)]
    if not resource:
        yield Run(v1.assign(fixed, x), {x: X[0]}, INVALID)
    yield Run(fixed.value())


def scatter(kind, v, ids, updates, resource):
    if resource:
        return apply(f"Resource{kind}", v.handle, ids, updates)
    return apply(kind, v, ids, updates)


def scatters(resource):
    for dtype, index in ("float32", "int32"), ("int32", "int64"):
        v = variable(data((4, 3), dtype), resource)
        ids, updates = v1.placeholder(index), v1.placeholder(dtype)
        for kind in "Update", "Add", "Sub", "Mul", "Div", "Min", "Max":
            step = scatter(f"Scatter{kind}", v, ids, updates, resource)
            yield Run(v.initializer)
            for at, shape in (
                ([3, 0, 3], (3, 3)),
                ([[1], [2]], (2, 1, 3)),
                (1, (3,)),
                ([0, 2], ()),
                ([], (0, 3)),
            ):
                yield from [Run(step, {ids: at, updates: nonzero(data(shape, dtype, 1))}), Run(v.value())]
            yield Run(step, {ids: [4], updates: np.ones((1, 3))}, INVALID)
        for kind in "Update", "Add", "Sub":
            step = scatter(f"ScatterNd{kind}", v, ids, updates, resource)
            yield Run(v.initializer)
            for at, shape in ([[3], [0], [3]], (3, 3)), ([[[1, 2]], [[0, 0]]], (2, 1)):
                yield from [Run(step, {ids: at, updates: data(shape, dtype, 1)}), Run(v.value())]
            yield Run(step, {ids: [[0, 3]], updates: [1]}, INVALID)


def gathers(resource):
    v = variable(data((2, 4, 3)), resource)
    yield Run(v.initializer)
    for index in INDICES:
        ids = v1.placeholder(index)
        outputs = [tf.gather(v, ids), v.gather_nd(ids) if resource else tf.gather_nd(v, ids)]
        if resource:
            outputs.append(apply("ResourceGather", v.handle, ids, dtype=v.dtype, batch_dims=1))
        yield from (Run(outputs, {ids: at}) for at in [[1, 0], [[1, 1, 0], [0, 1, 1]]])
        yield from (Run(output, {ids: [2, 0]}, INVALID) for output in outputs[:2])


def slice_assignments(resource):
    v, x, i = variable(X, resource), v1.placeholder("float32"), v1.placeholder("int32", [])
    yield Run(v.initializer)
    for where, shape in [
        (np.s_[i], (3,)),
        (np.s_[::-2, i:], (2, 2)),
        (np.s_[..., None, -1], (4, 1)),
        (np.s_[2, i], ()),
        (np.s_[i:i], (0, 3)),
    ]:
        yield from [Run(v[where].assign(x), {x: data(shape, seed=1), i: 1}), Run(v.value())]


def ordered_reads_and_writes(resource):
    v, w = variable(1.0, resource), variable(10.0, resource)

    def read(variable):  # the identity of a reference would still see later writes
        return variable.read_value() * 2

    results = [read(v)]
    for step in [
        lambda: v1.assign_add(v, 2.0).op,
        lambda: read(v),
        lambda: v1.assign(w, read(v) + read(w)).op,
        lambda: tf.group(v1.assign(v, read(w))),
        lambda: read(v) + read(w),
    ]:
        with tf.control_dependencies(results[-1:]):
            results.append(step())
    yield Run(v1.global_variables_initializer())
    yield from [Run(results), Run(results[::-1]), Run(results[-1]), Run(results[1]), Run([read(v), read(w)])]


def shared_names(resource):
    if resource:
        a, b = (raw.VarHandleOp(dtype="float32", shape=[4, 3], shared_name="both") for _ in range(2))
        yield from [Run(apply("AssignVariableOp", a, X)), Run(apply("ReadVariableOp", b, dtype="float32"))]
    else:
        a, b = (
            kind(dtype="float32", shape=[4, 3], shared_name="both") for kind in (raw.Variable, raw.VariableV2)
        )
        yield from [Run(apply("Assign", a, X)), Run(tf.identity(b))]


@pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])
@each(
    initialisation,
    assignments,
    changes_of_shape,
    scatters,
    gathers,
    slice_assignments,
    ordered_reads_and_writes,
    shared_names,
)
def test_variables(group, resource):
    check_program(lambda: group(resource), ulps=4 * (group is scatters))  # for the chains of divisions


def test_functions_update_variables_in_program_order():
    def program():
        v, x = variable(X, resource=True), v1.placeholder("float32", [4, 3])
        add = tf.function(lambda x: v.assign_add(x), autograph=False)

        @tf.function(autograph=False)
        def step(x):
            before = v.read_value()
            add(x)
            between = v.read_value()
            v.assign(between * 2)
            add(before)
            return before, between

        outputs = step(x)
        yield Run(v.initializer)
        yield from [Run(outputs, {x: X}), Run(outputs[0], {x: -X}), Run(v.value())]

    check_program(program, functional=True)


@pytest.mark.parametrize("version", ["", "V2"])
def test_queues(version):
    def program():
        types = [tf.float32, tf.string]
        queue = apply(f"FIFOQueue{version}", component_types=types, shapes=[[3], []], capacity=9)

        def act(kind, *inputs, **attrs):
            return apply(f"Queue{kind}{version}", queue, *inputs, **attrs)

        items = [v1.placeholder(dtype) for dtype in types]
        put, size, take = act("Enqueue", items), act("Size"), act("Dequeue", component_types=types)
        one = {items[0]: X[0], items[1]: array(b"one", "string")}
        many = {items[0]: X, items[1]: data((4,), "string")}
        yield from [Run(size), Run(put, one), Run(act("EnqueueMany", items), many), Run(size), Run(take)]
        yield from [Run(put, many, INVALID), Run(act("DequeueMany", 2, component_types=types))]
        yield from [Run(act("IsClosed")), Run(act("Close")), Run(put, one, "CancelledError"), Run(size)]
        yield from [Run(act("DequeueUpTo", 5, component_types=types)), Run(take, raises="OutOfRangeError")]
        yield Run(act("IsClosed"))

    check_program(program)


def test_queue_without_shapes_in_a_loop():
    def program():
        queue, n = v1.FIFOQueue(9, "int32"), v1.placeholder("int32", [])

        def body(i):
            with tf.control_dependencies([queue.enqueue(tf.range(i))]):
                return [i + 1]

        yield Run(tf.while_loop(lambda i: i < n, body, [0], parallel_iterations=1), {n: 3})
        yield from [Run(queue.dequeue())] * 3
        yield Run(queue.size())

    check_program(program)


def test_session_handles():
    with new_graph() as source:
        x = v1.placeholder("float32", name="x")
        raw.GetSessionHandle(value=x * 2, name="keep")
        handle = v1.placeholder("string", name="handle")
        tf.add(raw.GetSessionTensor(handle=handle, dtype="float32"), 1, name="y")
        raw.DeleteSessionTensor(handle=handle, name="delete")

    def transcript(sess, errors):
        first, second = (sess.run("keep:0", {"x:0": value}).handle for value in (X, X[0]))
        values = [sess.run("y:0", {"handle:0": handle}) for handle in (first, second, first)]
        sess.run("delete", {"handle:0": first})
        with pytest.raises(errors.InvalidArgumentError):
            sess.run("y:0", {"handle:0": first})
        return [*values, sess.run("y:0", {"handle:0": second})]

    with v1.Session(graph=source, config=CONFIG) as sess:
        expected = transcript(sess, tf.errors)
    with hilt.Session(hilt.load(source.as_graph_def().SerializeToString())) as sess:
        for value, want in zip(transcript(sess, hilt.errors), expected, strict=True):
            assert_same(value, want)
