"""Streams: state fed back by handle."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError

TABLE = [1, 2, 3, 4]


def build():
    """Each step adds `gain * TABLE[index]` to both entries of `total`, and counts itself."""
    total = hilt.placeholder(hilt.int32, [2], name="total")
    count = hilt.placeholder(hilt.int32, [], name="count")
    gain = hilt.placeholder(hilt.int32, [], name="gain")
    index = hilt.placeholder(hilt.int32, [], name="index")
    hilt.add(count, 1, name="next_count")
    next_total = hilt.add(total, gain * hilt.gather(TABLE, index), name="next_total")
    hilt.identity(next_total[0], name="first")


def start(sess, fetches="first:0", total=(0, 100), gain=10):
    return sess.stream(
        fetches,
        state={"total:0": "next_total:0", "count:0": "next_count:0"},
        initial={"total:0": total, "count:0": 0, "gain:0": gain},
    )


def step(stream, index):
    return stream.step({"index:0": index})


def values(stream):
    return {name: handle.numpy().tolist() for name, handle in stream.state.items()}


def state(first, count):
    return {"total:0": [first, first + 100], "count:0": count}


@pytest.fixture
def model(graph):
    build()


@pytest.fixture
def stream(sess, model):
    return start(sess)


@pytest.fixture
def growing(sess):
    """A stream that appends the fed column to its state and returns all of it."""
    past = hilt.placeholder(hilt.int32, [2, None], name="past")
    grown = hilt.concat([past, hilt.placeholder(hilt.int32, [2, 1], name="column")], 1)
    return sess.stream(grown, state={past: grown}, initial={past: np.zeros((2, 0), np.int32)})


def append(stream, value):
    top, bottom = stream.step({"column:0": [[value], [-value]]})
    assert top.tolist() == (-bottom).tolist()
    return top.tolist()


def test_step_feeds_each_output_back(stream):
    assert values(stream) == state(0, 0)
    assert [step(stream, i) for i in (0, 1, 3)] == [10, 30, 70]
    assert values(stream) == state(70, 3)


def test_step_returns_the_structure_of_the_fetches(sess, model):
    stream = start(sess, {"old": "count:0", "new": ["next_count:0", hilt.keep("next_total:0")]})
    results = [step(stream, 0) for _ in range(4)]
    assert [(r["old"], r["new"][0]) for r in results] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert [r["new"][1].numpy().tolist() for r in results] == [[10, 110], [20, 120], [30, 130], [40, 140]]


def test_states_are_updated_together(sess):
    a, b = hilt.placeholder(hilt.int64, []), hilt.placeholder(hilt.int64, [])
    fibonacci = sess.stream(a, state={a: b, b: a + b}, initial={a: 0, b: 1})
    assert [fibonacci.step({}) for _ in range(8)] == [0, 1, 1, 2, 3, 5, 8, 13]


def test_only_feeds_and_fetches_cross_the_boundary(stream, traffic):
    step(stream, 0)
    with traffic(to_device=4, to_host=4):
        step(stream, 0)
    with traffic(to_device=12, to_host=12):
        stream.scan({"index:0": np.zeros(3, np.int32)})


def test_initial_values_may_be_handles(sess, model):
    total, gain = sess.put(np.array([5, 105], np.int32)), sess.put(np.int32(2))
    stream = start(sess, total=total, gain=gain)
    assert [step(stream, sess.put(np.int32(1))) for _ in range(3)] == [9, 13, 17]
    assert total.numpy().tolist() == [5, 105]
    total.delete()
    gain.delete()
    stream.reset()
    assert step(stream, 0) == 7


def test_a_stream_aliases_no_array(sess, model):
    total, gain = np.array([0, 100], np.int32), np.array(10, np.int32)
    stream = start(sess, "next_total:0", total, gain)
    total[...] = gain[...] = -1
    step(stream, 0)[...] = -1
    assert values(stream) == state(10, 1)
    stream.reset()
    assert values(stream) == state(0, 0)


def test_a_feed_that_becomes_the_state_is_copied(sess):
    last, x = hilt.placeholder(hilt.float32, [4096]), hilt.placeholder(hilt.float32, [4096])
    buffer = np.zeros(4096, np.float32)
    delay = sess.stream(hilt.reduce_max(last), state={last: hilt.identity(x)}, initial={last: buffer})
    for i in (1, 2, 3):
        buffer[:] = i
        assert delay.step({x: buffer}) == i - 1
    block = np.full((2, 4096), 7, np.float32)
    assert delay.scan({x: block}).tolist() == [3, 7]
    block[...] = 0
    assert delay.step({x: buffer}) == 7


@pytest.mark.parametrize(
    "feeds",
    [
        {"index:0": 4},
        {"index:0": 0.5},
        {"index:0": [0]},
        {},
        {"idnex:0": 0},
        {"index:0": 0, "total:0": [0, 0]},
        {"index:0": 0, "gain:0": 1},
    ],
    ids=["out_of_range", "inexact", "shape", "missing", "misspelt", "state_input", "initial_entry"],
)
def test_a_failed_step_leaves_the_state(sess, stream, feeds):
    step(stream, 0)
    held = sess.stats().live_handles
    with pytest.raises(InvalidArgumentError):
        stream.step(feeds)
    assert sess.stats().live_handles == held
    assert values(stream) == state(10, 1)
    assert step(stream, 1) == 30


@pytest.mark.parametrize(
    ("loop", "initial"),
    [
        ({"count:0": "next_count:0"}, {}),
        ({"count:0": "next_count:0"}, {"count:0": [1, 2]}),
        ({"count:0": "next_cuont:0"}, {"count:0": 0}),
        ({"count:0": "as_float:0"}, {"count:0": 0}),
        ({"count:0": "as_pair:0"}, {"count:0": 0}),
    ],
    ids=["no_initial", "initial_shape", "misspelt", "output_dtype", "output_shape"],
)
def test_a_loop_that_does_not_close_is_refused(sess, graph, model, loop, initial):
    count = graph.get_tensor_by_name("count:0")
    hilt.cast(count, hilt.float32, name="as_float")
    hilt.stack([count, count], name="as_pair")

    def two_steps():
        stream = sess.stream("next_count:0", state=loop, initial=initial)
        stream.step({})
        stream.step({})

    with pytest.raises(InvalidArgumentError, match="count"):
        two_steps()


def test_scan_stacks_the_results_and_advances_the_state(sess, model):
    stream = start(sess, {"total": "next_total:0", "rest": ["count:0"]})
    got = stream.scan({"index:0": [0, 1, 3]})
    expected = np.array([[10, 110], [30, 130], [70, 170]], np.int32)
    np.testing.assert_array_equal(got["total"], expected, strict=True)
    assert got["rest"][0].tolist() == [0, 1, 2]
    got["total"][...] = -1
    assert values(stream) == state(70, 3)
    assert step(stream, 0)["total"].tolist() == [80, 180]


def test_scan_takes_any_layout_and_handles(sess, stream):
    assert stream.scan({"index:0": np.arange(4, dtype=">i8")[::-2]}).tolist() == [40, 60]
    assert stream.scan({"index:0": sess.put(np.array([0, 2], np.int32))}).tolist() == [70, 100]


def test_scan_walks_several_feeds_together(sess):
    total, a, b = (hilt.placeholder(hilt.float32, shape) for shape in ([], [2], []))
    new = total + hilt.reduce_sum(a) * b
    stream = sess.stream(new, state={total: new}, initial={total: 0})
    rows = np.asfortranarray([[1, 2], [3, 4], [5, 6]], np.float32)
    with pytest.raises(InvalidArgumentError):
        stream.scan({a: rows, b: [1, 10]})
    assert stream.scan({a: rows, b: [1, 10, 100]}).tolist() == [3, 73, 1173]


@pytest.mark.parametrize(
    "feeds",
    [{"index:0": [0, 1, 2, 4, 0]}, {"index:0": 0}, {"index:0": [[0]]}, {"index:0": [0], "count:0": [0]}],
    ids=["fourth_step", "no_axis", "shape", "state_input"],
)
def test_a_failed_scan_leaves_the_state(stream, feeds):
    step(stream, 0)
    with pytest.raises(InvalidArgumentError):
        stream.scan(feeds)
    assert values(stream) == state(10, 1)
    assert stream.scan({"index:0": [1, 1]}).tolist() == [30, 50]


def test_results_of_different_shapes_cannot_be_stacked(growing):
    with pytest.raises(InvalidArgumentError):
        growing.scan({"column:0": np.zeros((3, 2, 1), np.int32)})
    assert append(growing, 1) == [1]


def test_state_gives_fresh_handles_that_never_change(sess, stream):
    step(stream, 0)
    earlier = stream.state["total:0"]
    stream.state["total:0"].delete()
    assert [step(stream, 0) for _ in range(4)] == [20, 30, 40, 50]
    assert isinstance(earlier, hilt.TensorHandle)
    assert earlier.numpy().tolist() == [10, 110]
    assert sess.run("first:0", {**stream.state, "gain:0": 1, "index:0": 0}) == 51


def test_a_stream_holds_its_state_while_it_lives(sess, model):
    stream = start(sess)
    step(stream, 0)
    held = sess.stats().live_handles
    assert held >= 2
    for _ in range(50):
        step(stream, 0)
    assert sess.stats().live_handles == held
    fork = stream.fork()
    del stream
    assert step(fork, 0) == 520
    del fork
    assert (sess.stats().live_handles, sess.stats().live_handle_bytes) == (0, 0)


def test_only_streams_that_are_made_alike_share_their_initial_values(sess, model):
    first = start(sess)
    held = sess.stats().live_handles
    twin = start(sess)
    assert sess.stats().live_handles == held
    others = [start(sess, total=(1, 100)), start(sess, total=(1, 100), gain=7), start(sess, "next_count:0")]
    assert [step(stream, 1) for stream in [first, first, twin, *others]] == [20, 40, 20, 21, 15, 1]
    first.reset()
    assert (step(first, 0), step(twin, 0)) == (10, 30)


def test_reset_returns_to_the_initial_state(stream):
    for _ in range(2):
        assert [step(stream, 1) for _ in range(3)] == [20, 40, 60]
        stream.reset()
        assert values(stream) == state(0, 0)


def test_a_snapshot_never_changes(stream):
    step(stream, 0)
    snapshot = stream.snapshot()
    for _ in range(2):
        assert [step(stream, 1) for _ in range(4)] == [30, 50, 70, 90]
        stream.restore(snapshot)
        assert values(stream) == state(10, 1)
    stream.reset()
    assert values(stream) == state(0, 0)


def test_forks_are_independent(stream):
    step(stream, 0)
    fork = stream.fork()
    assert [(step(stream, 0), step(fork, 3)) for _ in range(3)] == [(20, 50), (30, 90), (40, 130)]
    fork.reset()
    assert (values(stream), values(fork)) == (state(40, 4), state(0, 0))
    fork.restore(stream.snapshot())
    assert step(fork, 0) == 50


def test_snapshot_restore_fork_and_reset_move_no_data(stream, traffic):
    step(stream, 0)
    with traffic():
        snapshot, fork = stream.snapshot(), stream.fork()
        stream.reset()
        stream.restore(snapshot)
    ours, theirs = (np.from_dlpack(each.state["total:0"], copy=False) for each in (stream, fork))
    assert np.shares_memory(ours, theirs)


@pytest.mark.parametrize("index", [0, 1], ids=["cpu:0", "cpu:1"])
def test_a_pickled_snapshot_restores_on_any_session_and_device(sess, stream, index):
    step(stream, 3)
    snapshot = stream.snapshot()
    step(stream, 3)
    data = pickle.dumps(snapshot)
    sess.close()
    with hilt.Graph().as_default() as graph:
        build()
    with hilt.Session(graph, device=f"cpu:{index}") as other:
        resumed = start(other)
        resumed.restore(pickle.loads(pickle.dumps(pickle.loads(data))))
        assert values(resumed) == state(40, 1)
        assert resumed.state["total:0"].device.endswith(f"CPU:{index}")
        assert step(resumed, 0) == 50


def test_a_snapshot_of_other_states_is_refused(stream, growing):
    step(stream, 0)
    with pytest.raises(InvalidArgumentError):
        stream.restore(growing.snapshot())
    assert values(stream) == state(10, 1)


def test_a_growing_state_builds_one_plan(sess, growing):
    for i in range(200):
        assert append(growing, i) == list(range(i + 1))
    assert sess.stats().plans_built == 1


def test_branches_of_a_growing_state_do_not_overwrite_each_other(growing):
    for i in (1, 2, 3):
        append(growing, i)
    snapshot, fork = growing.snapshot(), growing.fork()
    assert append(growing, 4) == [1, 2, 3, 4]
    assert append(fork, 5) == [1, 2, 3, 5]
    assert append(growing, 6) == [1, 2, 3, 4, 6]
    later = growing.snapshot()
    growing.restore(snapshot)
    assert append(growing, 7) == [1, 2, 3, 7]
    growing.restore(later)
    assert append(growing, 8) == [1, 2, 3, 4, 6, 8]
    assert append(fork, 9) == [1, 2, 3, 5, 9]


@pytest.mark.parametrize("call", ["step", "scan", "step_many"])
def test_a_call_that_times_out_moves_nothing(sess, call):
    total, n = hilt.placeholder(hilt.int64, []), hilt.placeholder(hilt.int64, [])
    (after,) = hilt.while_loop(lambda i: i < total + n, lambda i: [i + 1], [total])
    stream = sess.stream(after, {total: after}, {total: 0})
    other = stream.fork()
    calls = {
        "step": lambda count, timeout: stream.step({n: count}, timeout=timeout),
        "scan": lambda count, timeout: stream.scan({n: [0, count]}, timeout=timeout)[-1],
        "step_many": lambda count, timeout: sess.step_many({other: {n: 1}, stream: {n: count}}, timeout)[
            stream
        ],
    }
    with pytest.raises(hilt.errors.DeadlineExceededError) as raised:
        calls[call](2**62, 0.05)
    assert raised.value.stream is None
    assert (calls[call](3, 60), other.step({n: 0})) == (3, int(call == "step_many"))
    with pytest.raises(InvalidArgumentError, match="timeout"):
        calls[call](1, -1)


def test_a_timeout_covers_waiting_for_another_call(sess):
    queue = hilt.FIFOQueue(1, hilt.int32, shapes=[[]])
    signal = hilt.FIFOQueue(1, hilt.int32, shapes=[[]])
    with hilt.control_dependencies([signal.enqueue(0)]):
        stream = sess.stream(queue.dequeue())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(stream.step, timeout=60)
        sess.run(signal.dequeue())
        for call in (stream.step, partial(sess.step_many, {stream: {}})):
            with pytest.raises(hilt.errors.DeadlineExceededError, match="behind another"):
                call(timeout=0.01)
        sess.run(queue.enqueue(5))
        assert first.result() == 5
