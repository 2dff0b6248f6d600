"""Variables in graphs and eager code: snapshots, sharing, lifetimes and errors."""

import numpy as np
import pytest

import hilt
from hilt.compat import v1
from hilt.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError


def address(tensor):
    return np.asarray(tensor).ctypes.data


def reader(sess):
    """A function that reads, in `sess`, the float variable that a `ResourceHandle` names."""
    with sess.graph.as_default():
        handle = hilt.placeholder(hilt.resource, [])
        value = hilt.read_variable_op(handle, hilt.float32)
    return lambda given: sess.run(value, {handle: hilt.ResourceHandle.from_bytes(given.to_bytes())})


def test_eager_updates():
    v = hilt.Variable([1, 2], name="v")
    assert v.assign([5, 6]).assign_add([1, 1]).assign_sub([2, 0]) is v
    np.testing.assert_array_equal(v.numpy(), np.int32([4, 7]), strict=True)
    assert repr(v) == "<hilt.Variable 'v:0' shape=(2,) dtype=int32 numpy=[4, 7]>"


def test_each_session_has_its_own_value(sess):
    v = hilt.Variable(1)
    with hilt.Session(sess.graph) as other:
        for each in (sess, other):
            each.run(v.initializer)
        assert [sess.run(v.assign_add(2)), other.run(v.assign_sub(2))] == [3, -1]
        assert [sess.run(v), other.run(v)] == [3, -1]


def test_a_read_is_a_snapshot(sess):
    v = hilt.Variable(np.zeros(1000, np.float32))
    before = v.read_value()
    view = before[10:]
    with hilt.control_dependencies([before]):
        update = v.assign_add(hilt.ones([1000]))
    with hilt.control_dependencies([update]):
        fetches = [hilt.reduce_max(x) for x in (before, view, update, v.read_value())]
    sess.run(v.initializer)
    kept = sess.run(hilt.keep(update))
    assert sess.run(fetches) == [1, 1, 2, 2]
    assert kept.numpy().max() == 1
    sess.run(v.initializer)
    assert not sess.run(v).any()


@pytest.mark.parametrize("size", [1, 100_000])
def test_fed_and_fetched_arrays_alias_no_variable(sess, size):
    x = hilt.placeholder(hilt.float32, [size])
    v, fed = hilt.Variable(x), np.ones(size, np.float32)
    for update in [v.initializer, v.assign(x), v.assign(hilt.reshape(x, [-1]))]:
        fed[:] = 1
        sess.run(update, {x: fed})
        fed[:] = 7
        sess.run(v)[:] = 8
        sess.run(v.assign_add(hilt.ones([size])))[:] = 9
        assert (set(sess.run(v)), set(fed)) == ({2}, {7})


@pytest.mark.parametrize("size", [1, 100_000])
def test_eager_arrays_and_tensors_alias_no_variable(size):
    array, tensor = np.ones(size, np.float32), hilt.ones([size])
    variables = [hilt.Variable(array), hilt.Variable(tensor), hilt.Variable(0 * array).assign(array)]
    variables.append(hilt.Variable(variables[0]))
    array[:] = 7
    for v in variables:
        v.numpy()[:] = 8
        np.asarray(v)[:] = 9
        v.assign_add(v)
    assert [set(x.numpy()) for x in [*variables, tensor]] == [{2}] * 4 + [{1}]


@pytest.mark.parametrize("wrap", [lambda f: f, hilt.function], ids=["eager", "function"])
def test_an_update_is_in_place_only_when_no_reader_holds_the_buffer(wrap):
    v, one = hilt.Variable(np.zeros(100_000, np.float32)), hilt.ones([100_000])

    @wrap
    def grow():
        v.assign_add(one)

    grow()
    first = address(v.read_value())
    grow()
    assert address(v.read_value()) == first
    held = np.asarray(v.read_value())
    grow()
    assert address(v.read_value()) != first
    assert (set(held), set(v.numpy())) == ({2}, {3})


def test_updates_from_many_threads_are_atomic(sess, spawn):
    v, one = hilt.Variable(np.zeros(40_000, np.int32)), np.ones(40_000, np.int32)
    grow = v.assign_add(one)
    sess.run(v.initializer)

    def in_graph():
        return [(value.min(), value.max()) for value in (sess.run(grow) for _ in range(100))]

    def eagerly():
        with hilt.Context.from_session(sess):
            for _ in range(100):
                v.assign_add(one)
        return []

    seen = [pair for future in [spawn(work) for work in [in_graph, eagerly] * 4] for pair in future.result()]
    assert all(low == high for low, high in seen)
    assert len(set(seen)) == 400
    assert set(sess.run(v)) == {800}


@pytest.mark.parametrize("kind", [hilt.Variable, v1.Variable])
def test_feeding_a_variable_overrides_its_reads_for_one_run(sess, kind):
    v = kind(1.0)
    reads = [
        v,
        v + 0,
        v.read_value(),
        hilt.cond(v > 5, lambda: v + 0, lambda: -v),
        hilt.function(lambda: v + 0)(),
        hilt.while_loop(lambda x: x < 0.5, lambda x: [x + v], [0.0])[0],
    ]
    assert sess.run(reads, {v: 10}) == [10] * 6
    sess.run(v.initializer)
    assert sess.run(reads, {v: sess.put(np.float32(20))}) == [20] * 6
    assert sess.run(reads) == [1, 1, 1, -1, 1, 1]


@pytest.mark.parametrize(
    ("make", "later"),
    [(v1.Variable, 19), (hilt.Variable, 17), (lambda x: v1.Variable(x, use_resource=True), 17)],
)
def test_only_a_reference_variable_is_read_when_its_handle_is_used(sess, make, later):
    a = make(12.0)
    b = a + 5
    sess.run(a.initializer)
    handle = sess.run(hilt.get_session_handle(a.read_value()))
    assert sess.run(b, {a: handle}) == 17
    sess.run(a.assign_add(2))
    assert sess.run(b, {a: handle}) == later
    assert handle.numpy() == later - 5
    assert ("variable" in repr(handle).lower()) == (later == 19)
    del handle
    assert sess.stats().live_handles == 0


def test_a_shared_name_is_one_variable_within_a_container(sess):
    first, second = hilt.Variable(1, shared_name="s"), hilt.Variable(2, shared_name="s")
    with v1.container("other"):
        apart = hilt.Variable(3, shared_name="s")
    sess.run([first.initializer, apart.initializer])
    sess.run(second.assign_add(10))
    assert sess.run([first, second, apart]) == [11, 11, 3]
    with hilt.Context.from_session(sess):
        assert hilt.Variable(0, shared_name="s").assign_add(1).numpy() == 12
        with v1.container("other"):
            assert hilt.Variable(0, shared_name="s").numpy() == 3
        for unlike in (0.0, [0]):
            with pytest.raises(InvalidArgumentError, match="exists with"):
                hilt.Variable(unlike, shared_name="s")
    assert sess.run(first) == 12


def test_an_unnamed_variable_lives_while_something_refers_to_it(sess):
    read = reader(sess)
    with hilt.Context.from_session(sess):
        v = hilt.Variable(1.5)
        tensor = v.handle
        unnamed, named = tensor.numpy(), hilt.Variable(2.5, shared_name="kept").handle.numpy()
        del v
        assert read(unnamed) == 1.5
        del tensor
    with pytest.raises(NotFoundError):
        read(unnamed)
    assert read(named) == 2.5


def test_a_variable_ends_with_its_session(sess):
    context = hilt.Context.from_session(sess)
    with context:
        v = hilt.Variable(1)
        sess.close()
        for use in (v.numpy, lambda: v.assign(2), lambda: hilt.Variable(3)):
            with pytest.raises(RuntimeError, match="closed"):
                use()
    with pytest.raises(RuntimeError, match="closed"), context:
        pass


def test_an_uninitialised_variable(sess):
    v = hilt.Variable(1, name="count")
    for fetch in (v, v + 1, v.assign_add(1), v.assign_sub(1)):
        with pytest.raises(FailedPreconditionError, match=r"count.*uninitialized"):
            sess.run(fetch)
    with hilt.Context.from_session(sess), pytest.raises(FailedPreconditionError):
        v.numpy()
    assert sess.run([v.is_initialized(), v.initialized_value()]) == [False, 1]
    sess.run(v.assign(4))
    assert sess.run([v.is_initialized(), v.initialized_value()]) == [True, 4]


def test_a_refused_update_changes_nothing(sess):
    x = hilt.placeholder(hilt.int32)
    fixed, free = hilt.Variable([1, 2]), hilt.Variable([1, 2], shape=[None])
    sess.run([fixed.initializer, free.initializer])
    for update, value in [
        (fixed.assign, [1]),
        (fixed.assign_add, 1),
        (free.assign_sub, [1]),
        (free.assign, 1),
    ]:
        with pytest.raises(InvalidArgumentError):
            sess.run(update(x), {x: value})
    assert np.array(sess.run([fixed, free])).tolist() == [[1, 2]] * 2
    assert sess.run(free.assign(x), {x: [3]}).tolist() == [3]


def test_a_resource_of_the_wrong_type(sess):
    queue, ints = hilt.FIFOQueue(1, hilt.float32), hilt.Variable(1)
    sess.run(ints.initializer)
    for handle, message in [(queue.queue_ref, "FIFOQueue"), (ints.handle, "int32")]:
        with pytest.raises(InvalidArgumentError, match=message):
            reader(sess)(sess.run(handle))
    with pytest.raises(InvalidArgumentError, match="TensorHandle"):
        reader(sess)(sess.put(np.float32(1)).resource_handle)
    with hilt.Context.from_session(sess), pytest.raises(InvalidArgumentError, match="FIFOQueue"):
        hilt.read_variable_op(queue.queue_ref, hilt.float32)


def test_a_handle_from_another_session_of_the_same_graph(sess):
    v = hilt.Variable(1.5)
    with hilt.Session(sess.graph) as other:
        for each in (sess, other):
            each.run(v.initializer)
        assert reader(sess)(sess.run(v.handle)) == 1.5
        with pytest.raises(InvalidArgumentError, match="another session"):
            reader(other)(sess.run(v.handle))


def test_eager_variables_stay_in_their_own_context():
    outside = hilt.Variable(1.0)
    with hilt.Session(hilt.Graph()) as sess:
        with hilt.Context.from_session(sess):
            inside = hilt.Variable(2.0)
            with pytest.raises(InvalidArgumentError, match="another session"):
                outside.assign(3.0)
        with pytest.raises(InvalidArgumentError, match="another session"):
            inside.assign(3.0)
        with pytest.raises(InvalidArgumentError, match="another session"):
            reader(sess)(outside.handle.numpy())
    assert outside.numpy() == 1


def test_a_shared_name_never_names_an_unnamed_variable():
    with hilt.Session(hilt.Graph()) as sess, hilt.Context.from_session(sess):
        hilt.Variable(1, shared_name="_anonymous_1")
        assert hilt.Variable(2).numpy() == 2


def test_an_eager_variable_is_named_within_its_scope():
    with hilt.name_scope("layer"):
        assert hilt.Variable(1, name="w").name == "layer/w:0"


def test_a_fetched_variable_is_read_after_an_update_that_waits(sess):
    v, queue = hilt.Variable(1), hilt.FIFOQueue(1, hilt.int32, [[]])
    sess.run(v.initializer)
    assert sess.run([v, v.assign_add(queue.dequeue()), queue.enqueue(2)])[0] == 3
