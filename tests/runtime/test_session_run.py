"""Session.run: what can be fetched, callables, counters, and the end of a session."""

import collections

import numpy as np
import psutil
import pytest

import hilt
from hilt.errors import InvalidArgumentError

MIB = 1 << 20
Pair = collections.namedtuple("Pair", "left right")


def test_fetches_keep_their_nesting(sess):
    a, b, op = hilt.constant(1, name="a"), hilt.constant(2), hilt.no_op(name="nothing")
    got = sess.run({"list": [a, (b, op)], "names": ("a:0", "nothing"), 7: {"op": b.op}})
    assert got == {"list": [1, (2, None)], "names": (1, None), 7: {"op": None}}


def test_fetches_keep_their_container_types(sess):
    a, b = hilt.constant(1), hilt.constant(2)
    pair, ordered = sess.run([Pair(a, b), collections.OrderedDict(z=a, y=b)])
    assert type(pair) is Pair
    assert pair == (1, 2)
    assert type(ordered) is collections.OrderedDict
    assert list(ordered.items()) == [("z", 1), ("y", 2)]


@pytest.mark.parametrize("empty", [[], (), {}, [[], {"a": ()}]], ids=repr)
def test_empty_fetches(sess, empty):
    assert sess.run(empty) == empty


def test_the_same_tensors_in_other_structures_and_orders(sess):
    x, y = hilt.placeholder(hilt.int32), hilt.placeholder(hilt.int32)
    a, b = x - y, x * y
    assert sess.run([a, b], {x: 5, y: 2}) == [3, 10]
    assert sess.run([b, a], {y: 2, x: 5}) == [10, 3]
    assert sess.run((a, [b]), {y: 2, x: 5}) == (3, [10])
    assert sess.run({"p": a, "q": b}, {x: 5, y: 2}) == {"p": 3, "q": 10}
    assert sess.run({"q": a, "p": b}, {x: 5, y: 2}) == {"q": 3, "p": 10}


def test_a_fetch_list_changed_between_runs_is_read_again(sess):
    fetches = [hilt.constant(1)]
    assert sess.run(fetches) == [1]
    fetches[0] = hilt.constant(2)
    assert sess.run(fetches) == [2]


@pytest.mark.parametrize("fetch", [None, 3, [None]], ids=repr)
def test_a_fetch_of_another_type_is_a_type_error(sess, fetch):
    with pytest.raises(TypeError):
        sess.run(fetch)


def test_names_select_among_several_outputs(sess):
    x = hilt.placeholder(hilt.int32, [4], name="x")
    second = hilt.split(x, 2)[1]
    assert sess.run(second.name, {"x:0": [1, 2, 3, 4]}).tolist() == [3, 4]


def test_a_scalar_keeps_its_dtype(sess):
    got = sess.run(hilt.constant(3, hilt.int16))
    assert (got.dtype, got.shape, got) == (np.int16, (), 3)


def test_a_fetched_op_runs(sess):
    i = hilt.placeholder(hilt.int32, [])
    op = hilt.group(hilt.gather([1, 2], i))
    assert sess.run(op, {i: 1}) is None
    with pytest.raises(InvalidArgumentError):
        sess.run(op, {i: 2})


def test_placeholder_with_default(sess):
    x = hilt.placeholder_with_default([1, 2], [None])
    y = x * 2
    assert sess.run(y).tolist() == [2, 4]
    assert sess.run(y, {x: [5, 6, 7]}).tolist() == [10, 12, 14]
    assert sess.run(y).tolist() == [2, 4]


def test_the_graph_may_grow_between_runs(sess):
    x = hilt.constant(1)
    for expected in (2, 4, 8):
        x = x + x
        assert sess.run(x) == expected


@pytest.mark.parametrize("threads", [None, 1, 2, 5])
def test_results_do_not_depend_on_the_thread_count(graph, threads):
    value = (np.arange(300 * 300).reshape(300, 300) % 7).astype(np.float32)
    x = hilt.placeholder(hilt.float32, [None, None])
    y = hilt.matmul(x, x) + x
    with hilt.Session(graph, threads=threads) as sess:
        np.testing.assert_array_equal(sess.run(y, {x: value}), value @ value + value)


def test_callable_takes_its_feeds_in_order(sess):
    x, y = hilt.placeholder(hilt.int32), hilt.placeholder(hilt.int32, name="y")
    call = sess.make_callable({"d": x - y, "op": hilt.no_op()}, feed_list=["y:0", x])
    assert call(1, 10) == {"d": 9, "op": None}
    assert call(10, 1) == {"d": -9, "op": None}
    assert sess.make_callable(hilt.constant(4))() == 4


def test_callable_takes_and_returns_handles(sess):
    x = hilt.placeholder(hilt.int32, [])
    double = sess.make_callable(hilt.keep(x * 2), [x])
    store = sess.make_callable(hilt.get_session_handle(x + 1), [x])
    result = store(double(double(3)))
    assert isinstance(result, hilt.TensorHandle)
    assert result.numpy() == 13
    assert double(result.resource_handle).numpy() == 26
    assert sess.stats().live_handles == 1


def test_callable_checks_its_arguments(sess):
    x = hilt.placeholder(hilt.int32, [2])
    call = sess.make_callable(x + 1, [x])
    with pytest.raises(InvalidArgumentError):
        call([1, 2, 3])
    with pytest.raises((TypeError, InvalidArgumentError)):
        call()
    assert call([1, 2]).tolist() == [2, 3]


def test_stats_start_at_zero_and_are_frozen(sess):
    stats = sess.stats()
    sess.run(hilt.constant([1, 2]))
    assert (stats.live_handles, stats.live_handle_bytes) == (0, 0)
    assert (stats.bytes_to_device, stats.bytes_to_host, stats.bytes_between_devices) == (0, 0, 0)
    assert (stats.host_fallbacks, stats.plans_built) == (0, 0)
    with pytest.raises(AttributeError):
        stats.live_handles = 1


def test_byte_counters_follow_the_data(sess, traffic):
    x = hilt.placeholder(hilt.float32, [6])
    y, total = x + x, hilt.reduce_sum(x)
    value = np.ones(6, np.float32)
    with traffic(to_device=24, to_host=28):
        sess.run([y, total], {x: value})
    with traffic(to_device=24):
        handle = sess.put(value)
    with traffic():
        kept = sess.run(hilt.keep(y), {x: handle})
    with traffic(to_host=4):
        assert sess.run(total, {x: kept}) == 12
    with traffic(to_host=24):
        kept.numpy()
    assert sess.stats().host_fallbacks == 0


def test_live_handles_lists_sizes_and_producers(sess):
    x = hilt.placeholder(hilt.int64, [None, 3])
    kept = sess.run(hilt.keep(hilt.add(x, x, name="twice")), {x: np.ones((2, 3), np.int64)})
    stored = sess.run(hilt.get_session_handle(hilt.constant(1.0), name="store"))
    small, large = sorted(sess.live_handles(), key=lambda record: record.nbytes)
    assert (large.handle, large.op, large.device) == (kept.handle, "twice", kept.device)
    assert (large.dtype, large.shape, large.nbytes) == (hilt.int64, (2, 3), 48)
    assert (small.handle, small.op, small.nbytes) == (stored.handle, "store", 4)
    assert sess.stats().live_handle_bytes == 52
    del kept, stored
    assert list(sess.live_handles()) == []  # The records own nothing.


def test_trim_keeps_handles_and_plans_working(sess):
    x = hilt.placeholder(hilt.int32, [None])
    y = x + x
    handle = sess.run(hilt.keep(y), {x: [1, 2]})
    sess.trim()
    assert sess.run(hilt.keep(y), {x: handle}).numpy().tolist() == [4, 8]


def resident():
    return psutil.Process().memory_info().rss


def test_trim_gives_cached_memory_back(sess):
    handle = sess.put(np.ones(128 * MIB, np.uint8))
    held = resident()
    handle.delete()
    sess.trim()
    assert held - resident() > 64 * MIB


def test_close_frees_what_handles_still_refer_to(sess):
    handle = sess.put(np.ones(128 * MIB, np.uint8))
    held = resident()
    sess.close()
    assert held - resident() > 64 * MIB
    with pytest.raises(RuntimeError):
        handle.numpy()


@pytest.mark.parametrize("use", ["run", "put", "callable", "eval", "to", "stream", "step", "scan"])
def test_use_after_close(graph, use):
    x, state = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
    y = x + state
    with hilt.Session(graph) as sess:
        handle = sess.put(np.int32(1))
        call = sess.make_callable(y, [x, state])
        stream = sess.stream(y, state={state: y}, initial={state: 0})
        action = {
            "run": lambda: sess.run(y, {x: 1, state: 2}),
            "put": lambda: sess.put(np.int32(1)),
            "callable": lambda: call(1, 2),
            "eval": handle.eval,
            "to": lambda: handle.to("cpu:1"),
            "stream": lambda: sess.stream(y, state={state: y}, initial={state: 0}),
            "step": lambda: stream.step({x: 1}),
            "scan": lambda: stream.scan({x: [1, 2]}),
        }[use]
        action()
    sess.close()  # Closing twice does nothing.
    with pytest.raises(RuntimeError, match=r"(?i)closed"):
        action()


def test_a_with_block_only_closes_the_session(graph):
    other = hilt.Graph()
    with hilt.Session(other):
        assert hilt.constant(1).graph is graph


def test_import_loads_no_third_party_module_but_numpy(python):
    lines = python("""
        import sys
        import numpy
        before = set(sys.modules)
        import hilt
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(sorted(loaded - set(sys.stdlib_module_names) - {"numpy"}))
    """)
    assert lines == ["['hilt']"]
