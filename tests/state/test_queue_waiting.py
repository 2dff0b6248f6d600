"""Queue ops that wait: their order, how they end, and that no element is lost."""

import random
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hilt
from hilt.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError


@pytest.fixture
def queue(sess):
    return hilt.FIFOQueue(2, hilt.int32, shapes=[])


@pytest.fixture
def waiting(sess, spawn):
    """`waiting(fetch)` runs it in a thread, and returns a future once it has joined the queue's line."""
    signals = hilt.FIFOQueue(1, hilt.bool)

    def start(fetch):
        fetches = [fetch, signals.enqueue(True)]
        future = spawn(lambda: sess.run(fetches)[0])
        sess.run(signals.dequeue())
        assert not future.done()
        return future

    return start


def drain(sess, queue):
    sess.run(queue.close(cancel_pending_enqueues=True))
    return sess.run(queue.dequeue_many(queue.size())).tolist()


def test_dequeues_are_served_in_turn(sess, queue, waiting):
    takes = [queue.dequeue_many(5), queue.dequeue(), queue.dequeue_up_to(2), queue.dequeue()]
    futures = [waiting(take) for take in takes]
    sess.run(queue.enqueue_many(np.arange(10)))
    assert [future.result().tolist() for future in futures] == [[0, 1, 2, 3, 4], 5, [6, 7], 8]
    assert drain(sess, queue) == [9]


def test_enqueues_are_served_in_turn(sess, queue, waiting):
    puts = [queue.enqueue_many([[0, 1, 2, 3]]), queue.enqueue(4), queue.enqueue_many([[5, 6, 7]])]
    futures = [waiting(put) for put in puts]
    assert sess.run(queue.size()) == 2
    assert sess.run(queue.dequeue_many(8)).tolist() == list(range(8))
    assert [future.result() for future in futures] == [None] * 3


def test_close_ends_waiting_dequeues(sess, queue, waiting):
    sess.run(queue.enqueue_many([[1, 2]]))
    many, up_to, one = map(waiting, [queue.dequeue_many(3), queue.dequeue_up_to(3), queue.dequeue()])
    sess.run(queue.close())
    assert up_to.result().tolist() == [1, 2]
    assert [type(future.exception()) for future in (many, one)] == [OutOfRangeError] * 2


def test_close_lets_waiting_enqueues_finish(sess, queue, waiting):
    futures = [waiting(queue.enqueue_many([[1, 2, 3, 4]])), waiting(queue.enqueue(5))]
    sess.run(queue.close())
    with pytest.raises(CancelledError):
        sess.run(queue.enqueue(6))
    assert sess.run(queue.dequeue_up_to(9)).tolist() == [1, 2, 3, 4, 5]
    assert [future.result() for future in futures] == [None] * 2


@pytest.mark.parametrize("closed_before", [False, True])
def test_close_can_cancel_waiting_enqueues(sess, queue, waiting, closed_before):
    futures = [waiting(queue.enqueue_many([[1, 2, 3]])), waiting(queue.enqueue(4))]
    if closed_before:
        sess.run(queue.close())
    assert drain(sess, queue) == [1, 2]
    assert [type(future.exception()) for future in futures] == [CancelledError] * 2


def test_a_timeout_loses_no_element(sess, queue, waiting):
    producer = waiting(queue.enqueue_many([[1, 2, 3]]))
    for take in (queue.dequeue_many(4), queue.dequeue_up_to(4)):
        with pytest.raises(DeadlineExceededError):
            sess.run(take, timeout=0.02)
    with pytest.raises(DeadlineExceededError):
        sess.run(queue.enqueue(9), timeout=0.02)
    assert [sess.run(queue.dequeue()) for _ in range(3)] == [1, 2, 3]
    assert (producer.result(), drain(sess, queue)) == (None, [])


def test_a_run_that_fails_gives_up_its_place(sess, queue):
    index = hilt.placeholder(hilt.int32, [])
    with pytest.raises(InvalidArgumentError):
        sess.run([queue.dequeue(), hilt.gather([1], index)], {index: 5})
    sess.run(queue.enqueue(1))
    assert sess.run(queue.dequeue()) == 1


def test_closing_the_session_wakes_every_waiter(sess, queue, waiting, spawn):
    full = hilt.FIFOQueue(1, hilt.int32)

    def eagerly():
        with hilt.Context.from_session(sess):
            queue.dequeue_many(2)

    sess.run(queue.enqueue(1))
    futures = [spawn(eagerly)]
    while sess.run(queue.size()):  # What a waiter is about to take does not count.
        pass
    futures += [waiting(queue.dequeue()), waiting(full.enqueue_many([[1, 2]]))]
    sess.close()
    assert [type(future.exception()) for future in futures] == [CancelledError] * 3


def test_ctrl_c_loses_no_element():
    program = """
        import os, signal, threading
        import hilt

        with hilt.Graph().as_default() as graph:
            queue = hilt.FIFOQueue(2, hilt.int32, shapes=[])
            take = queue.dequeue_many(3)
        sess = hilt.Session(graph)
        with hilt.Context.from_session(sess):
            eager = lambda: queue.dequeue_many(3)
            traced = hilt.function(eager)
            for wait in [lambda: sess.run(take), eager, traced, lambda: queue.enqueue(9)]:
                queue.enqueue_many([[1, 2]])
                try:
                    # The timer's thread runs only if the waiter has let go of the GIL.
                    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                    wait()
                except KeyboardInterrupt:
                    print(queue.dequeue_many(2).numpy(), queue.size().numpy())
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert (done.stdout.splitlines(), done.stderr) == (["[1 2] 0"] * 4, "")


PLACES = {
    "plain": lambda take, x: take(),
    "cond": lambda take, x: hilt.cond(x > 0, take, lambda: x),
    "loop": lambda take, x: hilt.while_loop(lambda y: y < 1, lambda y: [y + take()], [0])[0],
    "function": lambda take, x: hilt.function(take)(),
    "nested": lambda take, x: hilt.function(lambda x: PLACES["loop"](lambda: PLACES["cond"](take, x), x))(x),
}


@pytest.mark.parametrize("place", PLACES)
def test_one_thread_runs_a_dequeue_and_the_enqueue_that_it_waits_for(sess, queue, place):
    x = hilt.placeholder(hilt.int32, [])
    fetches = [PLACES[place](queue.dequeue, x) + x, queue.enqueue(x * 10)]
    assert [sess.run(fetches, {x: i})[0] for i in (1, 2)] == [11, 22]


def test_two_loops_of_one_run_take_turns(sess, queue):
    def put(i):
        with hilt.control_dependencies([queue.enqueue(i)]):
            return [i + 1]

    digits = hilt.while_loop(lambda i, n: i < 8, lambda i, n: [i + 1, 10 * n + queue.dequeue()], [0, 0])[1]
    assert sess.run([digits, hilt.while_loop(lambda i: i < 9, put, [1])])[0] == 12345678


def test_one_run_passes_an_element_down_a_chain_that_was_built_backwards(sess):
    queues = [hilt.FIFOQueue(1, hilt.int32, shapes=[]) for _ in range(4)]
    fetches = [queues[0].dequeue(), *(queues[i].enqueue(queues[i + 1].dequeue() * 2) for i in range(3))]
    assert sess.run([*fetches, queues[3].enqueue(1)])[0] == 8


@pytest.mark.parametrize("capacity", [1, 5])
def test_eight_producers_and_eight_consumers(sess, spawn, capacity):
    queue, count = hilt.FIFOQueue(capacity, hilt.int32, shapes=[]), 300
    x = hilt.placeholder(hilt.int32, [])
    put, takes = queue.enqueue(x), [queue.dequeue(), queue.dequeue_up_to(3), queue.dequeue_up_to(7)]

    def produce(who):
        choose, sent = random.Random(who).choice, 0
        with hilt.Context.from_session(sess):
            while sent < count:
                value, size = who * count + sent, min(choose([0, 0, 1, 4]), count - sent)
                try:
                    if size == 0:
                        sess.run(put, {x: value}, timeout=choose([1e-5, 1e-4, 1e-3]))
                    elif size == 1:
                        queue.enqueue(value)
                    else:
                        queue.enqueue_many(np.arange(value, value + size))
                    sent += max(size, 1)
                except DeadlineExceededError:
                    pass

    def consume(who):
        choose, got = random.Random(-who).choice, []
        with hilt.Context.from_session(sess):
            while True:
                try:
                    if choose([True, True, False]):
                        got.extend(np.ravel(sess.run(choose(takes), timeout=choose([1e-5, 1e-4, 1e-3]))))
                    else:
                        got.append(queue.dequeue().numpy())
                except DeadlineExceededError:
                    pass
                except OutOfRangeError:
                    return got

    consumers = [spawn(consume, who) for who in range(8)]
    for producer in [spawn(produce, who) for who in range(8)]:
        producer.result()
    sess.run(queue.close())
    received = [consumer.result() for consumer in consumers]
    assert sorted(value for got in received for value in got) == list(range(8 * count))
    for got in received:
        assert sorted(got, key=lambda value: value // count) == sorted(got)


def test_the_size_of_a_closed_queue_counts_what_a_doomed_batch_leaves():
    with hilt.Graph().as_default() as graph, hilt.Session(graph) as sess:
        queue = hilt.FIFOQueue(5, hilt.int32, [[]])
        take, size = queue.dequeue_many(3), queue.size()
        with hilt.control_dependencies([queue.close()]):
            left = queue.size()
        sess.run(queue.enqueue_many([[1, 2]]))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sess.run, take, timeout=20)
            time.sleep(0.2)
            assert sess.run(left) == 2
        assert sess.run(size) == 2


def test_a_forked_child_does_not_wait_behind_its_parents_thread():
    program = """
        import os, threading, time, hilt
        with hilt.Graph().as_default() as graph:
            queue = hilt.FIFOQueue(2, hilt.int32)
            take, put = queue.dequeue(), queue.enqueue(7)
        sess = hilt.Session(graph)
        threading.Thread(target=sess.run, args=[take], daemon=True).start()
        time.sleep(0.3)
        if os.fork() == 0:
            sess.run(put)
            os._exit(sess.run(take, timeout=5))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "7\n"
