"""What may happen to a process while Hilt works: stops, exits, forks, collections and scarce resources."""

import os
import random
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hilt
from hilt.errors import CancelledError, DeadlineExceededError

# A longer soak: HILT_STRESS_SECONDS=60.
STRESS_SECONDS = float(os.environ.get("HILT_STRESS_SECONDS", "2"))

ENDLESS = """
import gc, multiprocessing, os, resource, signal, threading, time
import numpy as np
import hilt

with hilt.Graph().as_default() as graph:
    x = hilt.placeholder(hilt.float32, [None, None])
    square = x @ x
    loop = hilt.while_loop(lambda i: i >= 0, lambda i: [i * 1], [hilt.constant(1)])
    blocked = hilt.FIFOQueue(1, hilt.float32).dequeue()
    count = hilt.placeholder(hilt.int32, [])
    spin = hilt.while_loop(lambda i: i < count, lambda i: [i + 1], [hilt.constant(0)])
sess = hilt.Session(graph)
stream = sess.stream(spin)
ENDLESS = {
    "loop": lambda: sess.run(loop),
    "queue": lambda: sess.run(blocked),
    "scan": lambda: stream.scan({count: np.full(10**6, 1000, np.int32)}),
}
large = np.ones((512, 512), np.float32)
"""


@pytest.fixture
def program(python):
    return lambda source: python(ENDLESS + textwrap.dedent(source))


def test_ctrl_c_and_close_stop_every_kind_of_long_run(program):
    lines = program("""
        for stop in lambda: os.kill(os.getpid(), signal.SIGINT), lambda: sess.close():
            for call in ENDLESS.values():
                sess = hilt.Session(graph)
                stream = sess.stream(spin)
                try:
                    threading.Timer(0.2, stop).start()
                    call()
                except (KeyboardInterrupt, hilt.errors.CancelledError) as error:
                    print(type(error).__name__)
    """)
    assert lines == ["KeyboardInterrupt"] * 3 + ["CancelledError"] * 3


def test_a_timeout_stops_an_endless_loop(sess):
    loop = hilt.while_loop(lambda i: i >= 0, lambda i: [i * 1], [hilt.constant(1)])
    with pytest.raises(DeadlineExceededError):
        sess.run(loop, timeout=0.05)
    assert sess.run(hilt.constant(2) * 3) == 6


def test_exit_with_live_handles_and_busy_threads(program):
    lines = program("""
        def steps():
            while True:
                sess.run(hilt.keep(square), {x: large})

        def converting():
            while True:
                sess.run(square, {x: [[1]]})

        kept = [sess.put(large), sess.run(hilt.keep(square), {x: large}), stream.snapshot()]
        for call in *ENDLESS.values(), steps, converting, converting, converting:
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.3)
        print(sess.stats().live_handles >= 2)
    """)
    assert lines == ["True"]


@pytest.mark.parametrize(
    "call", ["h.resource_handle", "h.to_numpy_array()", "h.handle", "h.dtype", "read()", "one + [1]"]
)
def test_exit_while_native_code_calls_python(program, call):
    lines = program(f"""
        def repeat():
            while True:
                {call}

        with graph.as_default():
            variable = hilt.Variable(1.0)
        sess.run(variable.initializer)
        h, one, read = sess.put(large), hilt.constant([1]), lambda: sess.make_callable(variable)
        for _ in range(4):
            threading.Thread(target=repeat, daemon=True).start()
        time.sleep(0.1)
        print("ending")
    """)
    assert lines == ["ending"]


def test_a_fork_leaves_no_lock_held_in_the_child(program):
    lines = program("""
        with graph.as_default():
            queue = hilt.FIFOQueue(1, hilt.float32)
            body = lambda i: [i + queue.size()]
            locking = hilt.while_loop(lambda i: i >= 0, body, [hilt.constant(1)])
            size = queue.size()
        for call in lambda: sess.run(locking), ENDLESS["scan"]:
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.2)
        for _ in range(30):
            if not os.fork():
                signal.alarm(20)
                os._exit(int(sess.run(size) + np.ravel(stream.step({count: 3}))[0]))
            if (status := os.waitstatus_to_exitcode(os.wait()[1])) != 3:
                break
        print(status)
    """)
    assert lines == ["3"]


def test_ctrl_c_ends_the_wait_for_a_stream_that_another_thread_has(program):
    lines = program("""
        threading.Thread(target=ENDLESS["scan"], daemon=True).start()
        time.sleep(0.5)
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                stream.step({count: 1})
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert lines == ["interrupted"]


def test_forked_workers_use_the_parents_session_while_it_is_busy(program):
    lines = program("""
        def work(scale):
            return float(sess.run(square, {x: handle})[0, 0]) * scale

        def steps():
            while True:
                sess.run(hilt.keep(square), {x: sess.put(np.ones((1, 1), np.float32))})

        handle = sess.put(large)
        work(1)
        threading.Thread(target=steps, daemon=True).start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(pool.map_async(work, range(40), 1).get(60) == [512 * scale for scale in range(40)])
    """)
    assert lines == ["True"]


def test_the_collector_drops_handles_in_the_middle_of_calls_on_any_thread(program):
    lines = program("""
        def churn():
            for _ in range(300):
                cycle = [sess.run(hilt.keep(square), {x: [[2]]}), sess.stream(spin).fork()]
                cycle.append(cycle)
                sess.live_handles()

        gc.set_threshold(1)
        threads = [threading.Thread(target=churn) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads], gc.collect()
        print(sess.stats().live_handles)
    """)
    assert lines == ["0"]


def test_an_allocation_that_cannot_succeed(program):
    lines = program("""
        with graph.as_default():
            outer = hilt.transpose(x) @ x
        sess.run(square, {x: large})
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        wide = np.ones((1, 2**15), np.float32)
        everywhere = np.broadcast_to(np.float32(1), (2**15, 2**15))
        calls = [lambda: sess.run(outer, {x: wide}), lambda: sess.put(everywhere)]
        for call in *calls, lambda: hilt.ones([2**30]) + 1:
            try:
                call()
            except (hilt.errors.ResourceExhaustedError, MemoryError):
                print("refused")
        print(sess.run(square, {x: large})[0, 0], sess.stats().live_handles)
    """)
    assert lines == ["refused"] * 3 + ["512.0 0"]


def test_one_allowed_core_starts_no_worker(program):
    lines = program("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(hilt.Session(graph).run(square, {x: large})[0, 0])
        names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
        print([name for name in names if "hilt" in name])
    """)
    assert lines == ["512.0", "[]"]


def test_a_deep_graph_overflows_no_stack(python):
    lines = python("""
        import threading
        import hilt

        def chain():
            with hilt.Graph().as_default() as graph:
                x = y = hilt.placeholder(hilt.float32, [2])
                for _ in range(30_000):
                    y = y + x
            print(hilt.Session(graph).run(y, {x: [1, 2]}))

        threading.stack_size(256 << 10)
        threading.Thread(target=chain).start()
    """)
    assert lines == ["[30001. 60002.]"]


def test_sixteen_threads_mix_everything(graph):
    x = hilt.placeholder(hilt.float32, [None, None])
    step, product = x + 1, x @ x
    queue = hilt.FIFOQueue(64, hilt.float32)
    put, take = queue.enqueue(x), queue.dequeue()
    sessions, end = [hilt.Session(graph)], time.monotonic() + STRESS_SECONDS
    closing = threading.Lock()

    def run(sess, n):
        assert (sess.run(product, {x: np.ones((n, n), np.float32)}) == n).all()

    def stream(sess, n):
        call = sess.stream(step, state={x: step}, initial={x: [[n]]})
        call.step({})
        assert (call.fork().step({}), call.step({})) == (n + 2, n + 2)

    def through_queue(sess, n):
        sess.run(put, {x: sess.put(np.full((1, n), n, np.float32))})
        taken = sess.run(take, timeout=60)
        assert (taken == taken.size).all()

    def handles(sess, n):
        kept = [sess.run(hilt.keep(step), {x: [[index]]}) for index in range(n % 9)]
        assert [handle.numpy().item() for handle in kept] == list(range(1, n % 9 + 1))

    def close(sess, n):
        if n < 10:
            with closing:
                sessions.append(hilt.Session(graph))
                sessions.pop(0).close()

    def work(seed):
        draw, done = random.Random(seed), 0
        while time.monotonic() < end:
            sess = sessions[-1]
            try:
                draw.choice([run, stream, through_queue, handles, close])(sess, draw.randint(1, 200))
                done += 1
            except (CancelledError, RuntimeError):
                assert sess is not sessions[-1]
        return done

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(work, range(16))) > 16
    assert sessions[-1].stats().live_handles == 0
