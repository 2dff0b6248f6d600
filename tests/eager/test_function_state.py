"""Functions with variables: handles among their results, variables made inside, and the order of effects."""

import pytest

import hilt
from hilt.compat import v1
from hilt.errors import InvalidArgumentError

both_forms = pytest.mark.parametrize("wrap", [lambda fn: fn, hilt.function], ids=["eager", "function"])


def read(handle):
    assert handle.dtype is hilt.resource
    return float(hilt.read_variable_op(handle, hilt.float32))


def test_returns_handles_among_tensors():
    v1, v2 = hilt.Variable(1.25), hilt.Variable(2.0)
    fn = hilt.function(lambda v: (v.handle, 3 * v, v2.handle, v + v2), jit_compile=True)
    first, triple, second, total = fn(v1)
    assert (read(first), float(triple), read(second), float(total)) == (1.25, 3.75, 2, 3.25)
    v1.assign(7.0)
    assert read(first) == 7


def test_handle_as_an_argument():
    fn = hilt.function(lambda handle: (handle, hilt.read_variable_op(handle, hilt.float32) * 2))
    for value in (1.0, 4.0):
        handle, double = fn(hilt.Variable(value).handle)
        assert (read(handle), float(double)) == (value, 2 * value)


def test_handle_chosen_by_cond():
    a, b = hilt.Variable(1.0), hilt.Variable(2.0)
    choose = hilt.function(lambda first: hilt.cond(first, lambda: a.handle, lambda: b.handle))
    assert [read(choose(hilt.constant(first))) for first in (True, False)] == [1, 2]


def test_handle_created_inside():
    make = hilt.function(lambda x: hilt.Variable(x * 2).handle)
    handles = [make(hilt.constant(float(x))) for x in range(4)]
    assert [read(handle) for handle in handles] == [0, 2, 4, 6]


def test_handles_stay_on_the_host():
    with hilt.device("cpu:1"):
        v = hilt.Variable(1.0)
        handle, value = hilt.function(lambda: (v.handle, v * 2))()
    assert (handle.device[-5:], value.device[-5:], read(handle)) == ("CPU:0", "CPU:1", 1)


def test_variable_made_once_starts_from_the_first_call():
    made = []

    @hilt.function
    def accumulate(x):
        if not made:
            made.append(hilt.Variable(x * 10))
        return made[0].assign_add(x)

    assert [int(accumulate(hilt.constant(x))) for x in (1, 2, 3)] == [11, 13, 16]


@pytest.mark.parametrize("taken_first", [True, False])
def test_variable_made_once_in_a_branch(taken_first):
    made = []

    def then():
        made.extend([] if made else [hilt.Variable(10)])
        return made[0].assign_add(1)

    fn = hilt.function(lambda taken: hilt.cond(taken, then, lambda: 0))
    fn(hilt.constant(taken_first))
    assert int(fn(hilt.constant(True))) == 11 + taken_first


def fresh(x):
    v = hilt.Variable(100)
    v.assign_add(x)
    return v.read_value()


def test_variable_made_in_each_call():
    fn = hilt.function(fresh)
    assert [int(fn(hilt.constant(x))) for x in (1, 2, 3, 4)] == [101, 102, 103, 104]


def test_variable_made_in_each_call_of_a_nested_function():
    inner = hilt.function(fresh)
    outer = hilt.function(lambda x: inner(x) + inner(x) + inner(x))
    assert [int(outer(hilt.constant(x))) for x in (1, 2, 3)] == [303, 306, 309]


def test_keeping_a_new_variable_from_each_call_is_refused():
    kept = []
    fn = hilt.function(lambda: kept.append(hilt.Variable(1)))
    fn()
    with pytest.raises(InvalidArgumentError, match="in each call"):
        fn()


class Log:
    """Its digits are what was written, in order."""

    def __init__(self):
        self.digits = hilt.Variable(0, dtype=hilt.int64)

    def write(self, digit):
        self.digits.assign(self.digits * 10 + hilt.cast(digit, hilt.int64))


@both_forms
@pytest.mark.parametrize(("taken", "expected"), [(True, 1_23_4_506_516_5_7), (False, 1_4_506_516_5_7)])
def test_effects_keep_program_order(wrap, taken, expected):
    log = Log()
    inner = wrap(log.write)

    def then():
        log.write(2)
        inner(3)

    def test(i):
        log.write(5)
        return i < 2

    def body(i):
        inner(i)
        hilt.cond(i >= 0, lambda: log.write(6), lambda: None)
        return [i + 1]

    @wrap
    def program(taken):
        log.write(1)
        hilt.cond(taken, then, lambda: None)
        inner(4)
        hilt.while_loop(test, body, [0])
        log.write(7)

    program(hilt.constant(taken))
    assert int(log.digits) == expected


@both_forms
def test_reads_are_snapshots(wrap):
    v = hilt.Variable([1.0])

    @wrap
    def fn(alias):
        before = v.read_value()
        v.assign_add([1.0])
        between = hilt.read_variable_op(alias, hilt.float32)
        v.assign_add(before * 10)
        return before, between, v.read_value()

    assert [[x.numpy().item() for x in fn(v.handle)] for _ in range(2)] == [[1, 2, 12], [12, 13, 133]]


@both_forms
def test_queue_ops_keep_program_order(wrap):
    queue = hilt.FIFOQueue(4, [hilt.int32], shapes=[[]])

    @wrap
    def fn(x):
        queue.enqueue(x)
        queue.enqueue(x + 1)
        queue.dequeue()
        return queue.size(), queue.dequeue(), queue.size()

    assert [int(y) for y in fn(hilt.constant(5))] == [1, 6, 0]


def test_effects_after_a_failure_do_not_happen():
    v = hilt.Variable(0)

    @hilt.function
    def fn(index):
        v.assign_add(1)
        v.assign_add(hilt.gather([10], index))
        v.assign_add(100)

    with pytest.raises(InvalidArgumentError):
        fn(hilt.constant(3))
    assert int(v) == 1


def test_effects_in_a_graph_run_with_any_result():
    with hilt.Graph().as_default() as graph:
        log = Log()

        @hilt.function
        def fn(x):
            log.write(x)
            log.write(x + 1)
            return x

        first = fn(hilt.constant(1))
        with hilt.control_dependencies([first]):
            second = hilt.function(log.write)(3)
    with hilt.Session(graph) as sess:
        sess.run(log.digits.initializer)
        assert sess.run(first) == 1
        sess.run(second)
        assert sess.run(log.digits) == 12_123
        with hilt.Context.from_session(sess):
            fn(hilt.constant(7))
        assert sess.run(log.digits) == 12_123_78


def test_each_call_and_iteration_draws_anew():
    draw = hilt.function(lambda: hilt.random.uniform([1], dtype=hilt.float64))

    @hilt.function
    def fn():
        first = hilt.concat([draw(), draw()], 0)
        grow = [lambda x: hilt.size(x) < 5, lambda x: [hilt.concat([x, draw()], 0)]]
        return hilt.while_loop(*grow, [first], [[None]])[0]

    assert len({*fn().numpy(), *fn().numpy()}) == 10


def test_variable_made_in_each_call_in_a_graph():
    fn = hilt.function(fresh)
    with hilt.Graph().as_default() as graph:
        results = [fn(hilt.constant(1)) for _ in range(3)]
        initialize = v1.global_variables_initializer()
    with hilt.Session(graph) as sess:
        sess.run(initialize)
        assert [sess.run(results) for _ in range(2)] == [[101] * 3] * 2


def test_result_of_an_update_means_the_same_in_a_function():
    def fn(v):
        first = v.assign_add(1)
        second = v.assign_add(1)
        return first * 10 + second

    assert int(hilt.function(fn)(hilt.Variable(0))) == int(fn(hilt.Variable(0)))


def test_variable_made_in_each_call_in_a_loop():
    inner = hilt.function(fresh)
    outer = hilt.function(
        lambda x: hilt.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t + inner(x)), (0, 0))[1]
    )
    assert [int(outer(hilt.constant(1))) for _ in range(2)] == [303, 303]
