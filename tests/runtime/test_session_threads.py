"""Threads, forks, and the ways to stop a long run."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hilt
from hilt.errors import CancelledError, DeadlineExceededError, InvalidArgumentError

LARGE = np.eye(1024, dtype=np.float32)


@pytest.fixture
def slow(graph):
    """A session, a placeholder and a power of it that takes minutes when fed `LARGE`."""
    x = y = hilt.placeholder(hilt.float32, [None, None])
    for _ in range(5000):
        y = hilt.matmul(y, x)
    with hilt.Session(graph, threads=1) as sess:
        yield sess, x, y


def wait_until_running(sess, future):
    while not sess.stats().plans_built and not future.done():
        time.sleep(0.01)
    time.sleep(0.05)


def in_threads(work, count=8):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_a_timeout_stops_a_run_and_stores_nothing(slow):
    sess, x, y = slow
    fetches = [hilt.get_session_handle(-x), hilt.keep(y)]
    with pytest.raises(DeadlineExceededError):
        sess.run(fetches, {x: LARGE}, timeout=0.1)
    assert sess.stats().live_handles == 0
    assert [h.numpy().tolist() for h in sess.run(fetches, {x: [[1]]}, timeout=600)] == [[[-1]], [[1]]]


def test_close_cancels_a_run(slow):
    sess, x, y = slow
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(sess.run, y, {x: LARGE})
        wait_until_running(sess, future)
        sess.close()
        with pytest.raises(CancelledError):
            future.result()


def test_other_threads_use_the_session_during_a_long_scan(slow):
    sess, x, y = slow
    count = hilt.placeholder(hilt.int32, [])
    stream = sess.stream(y, state={count: count + 1}, initial={count: 0})
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(stream.scan, {x: LARGE[None]})
        while not sess.stats().plans_built and not future.done():
            time.sleep(0.01)
        try:
            assert sess.run(count * 2, {count: sess.put(np.int32(4))}) == 8
            assert not future.done()
        finally:
            sess.close()
        with pytest.raises((CancelledError, RuntimeError)):  # The latter if the scan had not yet begun.
            future.result()


@pytest.mark.parametrize("call", ["sess.run(y, {x: large})", "stream.scan({x: large[None]})"])
def test_ctrl_c_interrupts_a_run(python, call):
    lines = python(f"""
        import os, signal, threading
        import numpy as np
        import hilt

        with hilt.Graph().as_default() as graph:
            x = y = hilt.placeholder(hilt.float32, [None, None])
            for _ in range(5000):
                y = hilt.matmul(y, x)
            count = hilt.placeholder(hilt.int32, [])
            counted = count + 1
        sess = hilt.Session(graph, threads=1)
        stream = sess.stream(y, state={{count: counted}}, initial={{count: 0}})
        sess.run(y, {{x: [[1]]}})
        large, fetched = np.eye(1024, dtype=np.float32), sess.stats().bytes_to_host

        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            {call}
        except KeyboardInterrupt:
            print("interrupted", sess.stats().bytes_to_host - fetched)
        print([int(handle.numpy()) for handle in stream.state.values()], sess.run(y, {{x: [[-1]]}}).tolist())
    """)
    assert lines == ["interrupted 0", "[0] [[-1.0]]"]


def test_many_threads_share_one_plan_with_different_sizes(sess):
    x = hilt.placeholder(hilt.float32, [None, None])
    y = hilt.matmul(x, x) + 1

    def work(i):
        value = np.full((24 * i + 1,) * 2, i, np.float32)
        return np.unique([sess.run(y, {x: value}) for _ in range(20)]).tolist()

    assert in_threads(work) == [[(24 * i + 1) * i * i + 1] for i in range(8)]


def test_many_threads_keep_and_feed_handles(sess):
    x, step = hilt.placeholder(hilt.int32, [None]), hilt.placeholder(hilt.int32, [])
    y = x + step
    start = sess.put(np.zeros(20_000, np.int32))

    def work(i):
        handle = start
        for _ in range(100):
            handle = sess.run(hilt.keep(y), {x: handle, step: i})
        return np.unique(handle.numpy()).tolist()

    assert in_threads(work) == [[100 * i] for i in range(8)]
    stats = sess.stats()
    assert (stats.live_handles, stats.bytes_to_host) == (1, 8 * 80_000)
    assert not start.numpy().any()


def test_a_failure_in_one_thread_leaves_the_others_alone(sess):
    index = hilt.placeholder(hilt.int32, [])
    y = hilt.gather([0, 10, 20, 30], index)

    def attempt(i):
        try:
            return int(sess.run(hilt.keep(y), {index: i}).numpy())
        except InvalidArgumentError:
            return None

    assert in_threads(lambda i: {attempt(i) for _ in range(100)}) == [{0}, {10}, {20}, {30}, *[{None}] * 4]
    assert sess.stats().live_handles == 0


def test_threads_extend_the_graph_and_overflow_the_plan_cache(sess, graph):
    x = hilt.placeholder(hilt.int32, [])

    def work(i):
        with graph.as_default():
            return [sess.run(x + j, {x: i}) for j in range(40)]

    assert in_threads(work) == [list(range(i, i + 40)) for i in range(8)]


def test_forks_of_a_stream_step_in_parallel(sess):
    state, x = hilt.placeholder(hilt.int32, [None]), hilt.placeholder(hilt.int32, [1])
    grown = hilt.concat([state, x], 0)
    stream = sess.stream(grown, state={state: grown}, initial={state: [-2]})
    stream.step({x: [-1]})
    forks = [stream.fork() for _ in range(8)]
    got = in_threads(lambda i: [forks[i].step({x: [i]}) for _ in range(50)][-1].tolist())
    assert got == [[-2, -1] + [i] * 50 for i in range(8)]


def test_handles_dropped_in_other_threads_are_freed_at_once(sess):
    batches = [[sess.put(np.int32(j)) for j in range(50)] for _ in range(8)]
    assert sess.stats().live_handles == 400
    in_threads(lambda i: batches[i].clear())
    stats = sess.stats()
    assert (stats.live_handles, stats.live_handle_bytes, stats.plans_built) == (0, 0, 0)


def test_deleting_a_handle_while_others_feed_it(sess):
    x = hilt.placeholder(hilt.float32, [None])
    total = hilt.reduce_sum(x)
    handle = sess.put(np.ones(200_000, np.float32))

    def work(i):
        sums = set()
        for turn in range(100):
            if (i, turn) == (0, 20):
                handle.delete()
            try:
                sums.add(float(sess.run(total, {x: handle})))
            except InvalidArgumentError:
                sums.add("refused")
            sess.put(np.zeros(200_000, np.float32))  # Would reuse a buffer that was freed too early.
        return sums

    assert set().union(*in_threads(work, 4)) == {200_000, "refused"}


def test_handle_ids_differ_across_threads_and_sessions(graph):
    def work(_):
        with hilt.Session(graph) as sess:
            return [sess.put(np.int32(0)).handle.rsplit(";", 2)[1] for _ in range(50)]

    assert len({each for ids in in_threads(work) for each in ids}) == 400


def test_handle_ids_differ_across_processes_and_forks(python):
    program = """
        import os
        import numpy as np
        import hilt

        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [512, 512])
            y = hilt.matmul(x, x)
        sess = hilt.Session(graph, threads=2)

        def report():
            for _ in range(3):
                handle = sess.run(hilt.keep(y), {x: np.ones((512, 512))})
                print(handle.handle.rsplit(";", 2)[1], handle.numpy().min(), flush=True)

        report()
        for _ in range(2):
            if os.fork() == 0:
                report()
                os._exit(0)
            assert os.wait()[1] == 0
        report()
    """
    ids, values = zip(*(line.split() for line in python(program) + python(program)), strict=True)
    assert len(set(ids)) == 24
    assert set(values) == {"512.0"}


@pytest.mark.parametrize("work", ["folded sum", "fed sum", "folded product"])
def test_a_timeout_stops_a_single_long_op(sess, work):
    one = hilt.constant(1)
    if work == "folded product":
        y = hilt.matmul(*[hilt.constant(np.ones((3000, 3000), np.int32))] * 2)
    else:
        y = hilt.reduce_sum(hilt.broadcast_to(one, [200_000, 200_000]))
    with pytest.raises(DeadlineExceededError):
        sess.run(y, {one: 1} if work == "fed sum" else None, timeout=0.05)


def test_a_signal_handler_may_read_a_stream_that_is_running(python):
    lines = python("""
        import signal
        import numpy as np
        import hilt

        with hilt.Graph().as_default() as graph:
            total, x = hilt.placeholder(hilt.int32, [], "total"), hilt.placeholder(hilt.int32, [])
            long = hilt.reduce_sum(hilt.broadcast_to(x, [200_000, 200_000]))
        stream = hilt.Session(graph).stream([], state={total: total + long}, initial={total: 7})

        def handler(*_):
            print(stream.snapshot(), stream.fork().state["total:0"].numpy())
            stream.reset()

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            stream.scan({x: [1]})
        except hilt.errors.FailedPreconditionError:
            print("refused", stream.state["total:0"].numpy())
    """)
    assert lines == ['<hilt.Snapshot "total:0": int32[]> 7', "refused 7"]


def test_steps_of_one_stream_from_many_threads_all_count(sess):
    total = hilt.placeholder(hilt.int32, [50_000], name="total")
    stream = sess.stream([], state={total: total + 1}, initial={total: np.zeros(50_000)})
    in_threads(lambda _: [stream.step() for _ in range(50)])
    assert np.unique(stream.state["total:0"].numpy()).tolist() == [400]
