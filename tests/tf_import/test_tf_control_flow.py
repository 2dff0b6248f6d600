"""The same programs as TensorFlow 1's Switch and Merge, as TensorFlow 2's If and While, and frozen."""

import pytest
import tensorflow as tf
from samples import array, data, uniform
from tf_graphs import (
    BOTH,
    FROZEN,
    RANKED,
    Case,
    Run,
    check,
    check_program,
    check_saved_model,
    compare,
    each,
    freeze,
    raw,
    run_hilt,
    v1,
)

import hilt

X = data((2, 3))


def plain_cond(n, x):
    return tf.cond(n > 1, lambda: (x * 2, n), lambda: (x - 1, -n))


def passing_cond(n, x):
    return tf.cond(n > 1, lambda: (x, tf.constant(1), x, x), lambda: (-x, tf.constant(2), x, x + 1))


def cond_of_two_shapes(n, x):
    return tf.shape(tf.cond(n > 1, lambda: x[:1], lambda: tf.concat([x, x], 0)))


def nested_conds(n, x):
    def inner():
        return tf.cond(n > 2, lambda: x * 3, lambda: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: x + 5))

    return tf.cond(n > 0, inner, lambda: -x)


def chain_on_one_predicate(n, x):
    training = n > 1
    for step in 1.0, 2.0, 3.0:
        x = tf.cond(training, lambda x=x, step=step: x * step, lambda x=x: x - 1) + x
    return x, tf.cond(training, lambda: tf.cond(training, lambda: x + 1, lambda: x + 2), lambda: x + 3)


def guarded_failure(n, x):
    return tf.cond(n < 2, lambda: tf.gather(x, n), lambda: x[0] * 0), tf.cond(
        n > 0, lambda: 6 // n, lambda: n
    )


def first_true_case(n, x):
    return tf.case([(n > 2, lambda: x + 1), (n > 0, lambda: x * 2)], default=lambda: -x)


def exclusive_case(n, x):
    return tf.case([(tf.equal(n, 1), lambda: x + 1), (n > 2, lambda: x * 2)], lambda: -x, exclusive=True)


def indexed_case(n, x):
    return [tf.switch_case(n + shift, [lambda: x + 1, lambda: x * 2, lambda: -x]) for shift in (0, -1)]


def plain_loop(n, x):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y * 2 + x), (0, x))


def swapping_loop(n, x):
    def body(i, a, b, same, _):
        return i + 1, b, a + b, same, tf.constant(7)

    return tf.while_loop(lambda i, *_: i < n, body, (0, x, -2 * x, x, 0))[1:]


def loop_until_large(n, x):
    return tf.while_loop(
        lambda y: tf.reduce_sum(y) < 99, lambda y: [y * 2], [abs(x)], maximum_iterations=n * 2
    )


def growing_loop(n, x):
    def body(i, y):
        return i + 1, tf.concat([y, x * tf.cast(i, x.dtype)], 0)

    return tf.while_loop(lambda i, _: i < n, body, (0, x[:0]), (tf.TensorShape([]), tf.TensorShape(None)))


def nested_loops(n, x):
    def body(i, y):
        return i + 1, tf.while_loop(lambda j, _: j < i + n, lambda j, z: (j + 1, z + x), (0, -y))[1]

    return tf.while_loop(lambda i, _: i < n, body, (0, x))


def loops_in_a_row(n, x):
    count, y = plain_loop(n, x)
    return plain_loop(count + 1, y)


def loop_in_cond(n, x):
    return tf.cond(n > 1, lambda: plain_loop(n, x)[1], lambda: nested_loops(n, x)[1] - 1)


def conds_in_loop(n, x):
    outer = n > 1

    def body(i, y):
        y = tf.cond(tf.equal(i % 2, 0), lambda: y + x, lambda: plain_loop(i, y)[1])
        return i + 1, tf.cond(outer, lambda: y - 1, lambda: x)

    return tf.while_loop(lambda i, _: i < n, body, (0, x))


def cond_in_loop_condition(n, x):
    return tf.while_loop(
        lambda i, _: tf.cond(n > 1, lambda: i < n, lambda: i < 5), lambda i, y: (i + 1, y + x), (0, x)
    )


def nested_calls(n, x):
    inner = tf.function(lambda y: tf.unstack(y, 2)[::-1], autograph=False)
    outer = tf.function(lambda y: tf.stack(inner(y)) + x, autograph=False)
    return tf.while_loop(
        lambda i, _: i < n, lambda i, y: (i + 1, tf.reshape(outer(y), tf.shape(y))), (0, outer(x))
    )


PROGRAMS = [
    *(plain_cond, passing_cond, cond_of_two_shapes, nested_conds, chain_on_one_predicate, guarded_failure),
    *(first_true_case, exclusive_case, indexed_case),
    *(plain_loop, swapping_loop, loop_until_large, growing_loop, nested_loops, loops_in_a_row),
    *(loop_in_cond, conds_in_loop, cond_in_loop_condition, nested_calls),
]


@pytest.mark.parametrize("functional", BOTH, ids=["switches", "functions"])
@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_fed_programs(fn, functional):
    def program():
        n, x = v1.placeholder("int32", []), v1.placeholder("float32", [2, 3] if functional else None)
        outputs = tf.nest.flatten(fn(n, x))
        for count, value in (0, X), (1, X), (2, -X), (3, X), (2, X):
            yield Run(outputs, {n: count, x: value})
        yield Run(outputs[-1], {n: 3, x: -X})

    check_program(program, functional)


@pytest.mark.parametrize("form", ["constant", "function", *FROZEN])
def test_other_forms(form):
    counts = [0, 3] if form == "constant" else [3]
    check([Case(f"{fn.__name__} {n}", fn, array(n, "int32"), X) for fn in PROGRAMS for n in counts], [form])


def dynamic_rnn(x, lengths, w):
    steps = tf.shape(x)[0]
    inputs = tf.TensorArray(x.dtype, steps).unstack(x)

    def body(t, h, outputs):
        new = tf.tanh(tf.concat([inputs.read(t), h], 1) @ w)
        h, out = tf.cond(
            t < tf.reduce_min(lengths),
            lambda: (new, new),
            lambda: (v1.where(t < lengths, new, h), v1.where(t < lengths, new, tf.zeros_like(new))),
        )
        return t + 1, h, outputs.write(t, out)

    start = 0, tf.zeros(tf.stack([tf.shape(x)[1], 4])), tf.TensorArray(x.dtype, steps)
    shapes = tf.TensorShape([]), tf.TensorShape([None, None]), tf.TensorShape(None)
    _, h, outputs = tf.while_loop(lambda t, *_: t < steps, body, start, shapes)
    return h, outputs.stack()


def sequences():
    x = data((4, 3))
    for name, fn in {
        "map_fn": lambda x: tf.map_fn(lambda row: row * 2 + x[0], x),
        "map_fn of pairs": lambda x: tf.map_fn(lambda p: p[0] > p[1], (x, -x), fn_output_signature=tf.bool),
        "nested map_fn": lambda x: tf.map_fn(lambda row: tf.map_fn(lambda y: y + row, row), x),
        "scan": lambda x: tf.scan(lambda total, row: total * 2 + row, x),
        "reverse scan": lambda x: tf.scan(lambda total, row: total - row, x, x[0], reverse=True),
        "foldr": lambda x: tf.foldr(lambda total, row: total * 2 + row, x),
    }.items():
        yield Case(name, fn, x, forms=RANKED)
    yield Case(
        "map_fn", lambda x: tf.map_fn(tf.square, x), x[:0], forms=["constant", "known shape", "function"]
    )
    operands = uniform((5, 2, 3)), array([5, 2], "int32"), uniform((7, 4), low=-1, high=1)
    yield Case("dynamic_rnn", dynamic_rnn, *operands, forms=RANKED, ulps=32, atol=32)


@pytest.mark.parametrize("forms", [None, FROZEN], ids=["live", "frozen"])
def test_loops_over_sequences(forms):
    check(sequences(), forms)


def fetches_from_branches():
    p, x, only_if_true = v1.placeholder("bool", []), v1.placeholder("float32"), v1.placeholder("float32")
    inside = {}
    y = tf.cond(
        p, lambda: inside.setdefault(True, x * only_if_true) + 1, lambda: inside.setdefault(False, -x) * 2
    )
    for taken in BOTH:
        feeds = {p: taken, x: X, only_if_true: 3}
        yield Run([y, inside[taken]], feeds)
        yield Run(inside[taken], feeds)
        yield Run(inside[not taken], feeds, "InvalidArgumentError")


def bare_switches():
    p, x = v1.placeholder("bool", []), v1.placeholder("float32")
    low, high = raw.Switch(data=x, pred=p)
    for taken in BOTH:
        yield Run(raw.Merge(inputs=[low - 1, high * 2]), {p: taken, x: X})
        yield Run(raw.Merge(inputs=[high, low]), {p: taken, x: X})


def unfetched_gradients():
    n, x = v1.placeholder("int32", []), v1.placeholder("float32", [2, 3])
    y = conds_in_loop(n, x)[1] + tf.scan(lambda total, row: total * row, x)
    tf.gradients(y, x)  # adds counters and stack pushes to the forward loops
    for count in 0, 3:
        yield Run(y, {n: count, x: X})


def assertions_in_loops():
    n = v1.placeholder("int32", [])

    def body(i):
        with tf.control_dependencies([tf.Assert(i < 2, [i])]):
            return [i + 1]

    y = tf.while_loop(lambda i: i < n, body, [0])
    yield from [Run(y, {n: 2}), Run(y, {n: 3}, "InvalidArgumentError"), Run(y, {n: 1})]


def updates(resource):
    n, total = v1.placeholder("int32", []), v1.Variable(1, use_resource=resource)

    def after(update, fn):
        with tf.control_dependencies([update]):
            return fn()

    def branch(i):
        return tf.cond(
            tf.equal(i % 2, 0),
            lambda: tf.identity(v1.assign_add(total, i + 10)),
            lambda: after(v1.assign_sub(total, 1), lambda: -i),
        )

    def loop(update):
        return tf.while_loop(lambda i: i < n, lambda i: [after(update(i), lambda: i + 1)], [0], None, 1)

    steps = [branch(n), loop(lambda i: v1.assign_add(total, i + 1)), loop(branch)]
    if resource:  # a Case calls functions, which cannot take references
        steps.append(tf.switch_case(n, [lambda k=k: tf.identity(v1.assign_add(total, k)) for k in (2, 3)]))
    yield Run(total.initializer)
    for count in 0, 3, 4:
        for step in steps:
            yield from [Run(step, {n: count}), Run(total.value())]


def reference_as_loop_variable():
    n, total = v1.placeholder("int32", []), v1.Variable(1, use_resource=False)

    def body(i, reference):
        return i + 1, raw.RefIdentity(input=v1.assign_add(reference, i + 1))

    _, last = tf.while_loop(lambda i, _: i < n, body, (0, total.op.outputs[0]), parallel_iterations=1)
    yield Run(total.initializer)
    for count in 0, 3, 2:
        yield from [Run(last * 2, {n: count}), Run(total.value())]


def reference_updates():
    return updates(resource=False)


def resource_updates():
    return updates(resource=True)


@each(
    fetches_from_branches,
    bare_switches,
    unfetched_gradients,
    assertions_in_loops,
    reference_as_loop_variable,
    reference_updates,
    resource_updates,
)
def test_runs_with_switches(group):
    check_program(group)


@each(unfetched_gradients, assertions_in_loops, resource_updates)
def test_runs_with_functions(group):
    check_program(group, functional=True)


SIGNATURE = [tf.TensorSpec([], "int32"), tf.TensorSpec([2, 3])]


def weighted(writes):
    module = tf.Module()
    module.w, module.calls = tf.Variable(data((3,))), tf.Variable(2.0)

    def body(i, y):
        if writes:
            module.calls.assign_add(1.0)
        return i + 1, tf.switch_case(i, [lambda: y * module.w, lambda: y + module.calls])

    @tf.function(autograph=False)
    def call(n, x):
        y = tf.while_loop(lambda i, _: i < n, body, (0, x))[1]
        return tf.cond(n > 1, lambda: y + (module.w.assign_add(x[0]) if writes else module.w), lambda: -y)

    return module, call


def test_saved_variables_in_loops_and_branches(tmp_path):
    module, call = weighted(writes=True)
    tf.saved_model.save(module, tmp_path, call.get_concrete_function(*SIGNATURE))
    check_saved_model(tmp_path, *([array(n, "int32"), X] for n in [3, 0, 1, 2, 3]))


@pytest.mark.parametrize("lower", BOTH)
def test_frozen_variables_in_loops_and_branches(lower):
    _module, call = weighted(writes=False)
    source, [name], feeds = freeze(call, [array(0, "int32"), X], lower)
    graph = hilt.load(source.as_graph_def().SerializeToString())
    with hilt.Session(graph) as sess:
        for count in range(4):
            values = array(count, "int32"), X
            value = run_hilt(sess, name, dict(zip(feeds, values, strict=True)))
            compare(graph, name, value, call(*values).numpy())
