"""One queue between a graph and eager code."""

import itertools

import numpy as np
import pytest

import hilt
from hilt.compat import v1
from hilt.errors import CancelledError, InvalidArgumentError, OutOfRangeError


def test_an_element_goes_from_graph_to_eager_code_and_back_with_no_copy(sess):
    queue, x = hilt.FIFOQueue(1, hilt.float32, shared_name="q"), hilt.placeholder(hilt.float32)
    handle = sess.put(np.arange(100_000, dtype=np.float32))
    before = sess.stats()
    sess.run(queue.enqueue(x), {x: handle})
    with hilt.Context.from_session(sess):
        tensor = hilt.FIFOQueue(1, hilt.float32, shared_name="q").dequeue()
        queue.enqueue(tensor)
    back, after = sess.run(hilt.keep(queue.dequeue())), sess.stats()
    assert (after.bytes_to_host, after.bytes_to_device) == (before.bytes_to_host, before.bytes_to_device)
    assert len({np.asarray(each).ctypes.data for each in (handle, tensor, back)}) == 1


@pytest.mark.parametrize("size", [1, 100_000])
def test_elements_alias_no_array_or_variable(sess, size):
    queue, x = hilt.FIFOQueue(-1, hilt.float32), hilt.placeholder(hilt.float32)
    array = np.ones((2, size), np.float32)
    v = hilt.Variable(array[0])
    sess.run(v.initializer)
    sess.run([queue.enqueue(x), queue.enqueue_many(x), queue.enqueue(v), queue.enqueue(v)], {x: array})
    with hilt.Context.from_session(sess):
        queue.enqueue(array)
        queue.enqueue_many(array)
        v.assign_add(v)
    array[:] = 7
    for _ in range(8):
        element = sess.run(queue.dequeue())
        assert set(element.flat) == {1}
        element[:] = 8


@pytest.mark.parametrize("order", list(itertools.permutations(["queue", "objects", "session"])), ids="-".join)
def test_either_side_may_end_first(order):
    with hilt.Graph().as_default() as graph:
        put = hilt.FIFOQueue(4, hilt.int32, shared_name="q").enqueue(5)
    sess = hilt.Session(graph)
    sess.run(put)
    objects = [hilt.Context.from_session(sess)]
    with objects[0]:
        objects.append(hilt.FIFOQueue(4, hilt.int32, shared_name="q"))
        taken = objects[1].dequeue()

    def close_queue():
        with hilt.Context.from_session(sess):
            hilt.FIFOQueue(4, hilt.int32, shared_name="q").close()

    for done, step in enumerate(order):
        if step == "queue" and "session" in order[:done]:
            with pytest.raises(RuntimeError):
                close_queue()
        else:
            {"queue": close_queue, "objects": objects.clear, "session": sess.close}[step]()
        if "session" in order[: done + 1]:
            with pytest.raises(RuntimeError):
                sess.run(put)
        elif "queue" in order[: done + 1]:
            with pytest.raises(CancelledError):
                sess.run(put)
        else:
            assert (sess.run(put), taken.numpy()) == (None, 5)


def test_eager_code_sees_that_the_graph_has_closed_the_queue(sess):
    queue = hilt.FIFOQueue(2, hilt.int32)
    sess.run(queue.enqueue(1))
    sess.run(queue.close())
    with hilt.Context.from_session(sess):
        assert (queue.is_closed().numpy(), queue.dequeue().numpy()) == (True, 1)
        with pytest.raises(OutOfRangeError):
            queue.dequeue()
        with pytest.raises(CancelledError):
            queue.enqueue(2)


def test_only_the_same_name_container_and_session_share_a_queue(sess):
    queue, same = (hilt.FIFOQueue(2, hilt.int32, shared_name="q") for _ in range(2))
    with v1.container("other"):
        apart = hilt.FIFOQueue(2, hilt.int32, shared_name="q")
    sess.run([queue.enqueue(1), hilt.Variable(1, shared_name="q").initializer])
    assert sess.run([same.size(), apart.size()]) == [1, 0]
    with hilt.Session(sess.graph) as other:
        assert other.run(queue.size()) == 0
        with hilt.Context.from_session(other):
            foreign = hilt.FIFOQueue(2, hilt.int32, shared_name="q")
        with hilt.Context.from_session(sess), pytest.raises(InvalidArgumentError, match="another session"):
            foreign.enqueue(1)


@pytest.mark.parametrize("element", [1, [1], [1, 2, 3], {"a": 1, "b": 2}])
def test_an_element_needs_one_value_for_each_component(element):
    queue = hilt.FIFOQueue(2, [hilt.int32, hilt.int32])
    with pytest.raises(InvalidArgumentError):
        queue.enqueue(element)
    assert queue.size().numpy() == 0
