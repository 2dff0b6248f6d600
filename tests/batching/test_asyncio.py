"""`step_async` and `run_async`: batches without a timer, failures that stay apart, and cancellation."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hilt
from hilt._runtime import awaiting, spare_threads
from hilt.errors import CancelledError, FailedPreconditionError, InvalidArgumentError

WEIGHTS = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
TABLE = np.random.default_rng(1).standard_normal((10, 8)).astype(np.float32)
FOR_EVER = 2**62


def run(coroutine):
    async def limited():
        async with asyncio.timeout(60):
            return await coroutine

    result = asyncio.run(limited())
    assert not awaiting._queued
    return result


class Recurrent:
    """`h = tanh(h @ WEIGHTS + TABLE[token])`."""

    def __init__(self):
        with hilt.Graph().as_default() as graph:
            self.h = hilt.placeholder(hilt.float32, [1, 8], "h")
            self.token = hilt.placeholder(hilt.int32, [1], "token")
            self.next = hilt.tanh(self.h @ WEIGHTS + hilt.gather(TABLE, self.token))
        self.sess = hilt.Session(graph)

    def stream(self):
        return self.sess.stream(self.next, {self.h: self.next}, {self.h: np.zeros((1, 8), np.float32)})

    @staticmethod
    def after(tokens):
        h = np.zeros((1, 8), np.float32)
        for token in tokens:
            h = np.tanh(h @ WEIGHTS + TABLE[token])
        return h


def counting():
    """A stream that adds `n` to its state, in a loop of `n` turns."""
    with hilt.Graph().as_default() as graph:
        total, n = hilt.placeholder(hilt.int64, [], "total"), hilt.placeholder(hilt.int64, [], "n")
        (after,) = hilt.while_loop(lambda i: i < total + n, lambda i: [i + 1], [total])
    sess = hilt.Session(graph)
    return sess, sess.stream(after, {total: after}, {total: 0})


def consuming():
    """A stream that adds an element of a queue to its state, and what fills and measures the queue."""
    with hilt.Graph().as_default() as graph:
        queue = hilt.FIFOQueue(10, hilt.int32, shapes=[[]])
        total, x = hilt.placeholder(hilt.int32, [], "total"), hilt.placeholder(hilt.int32, [], "x")
        after, put, size = total + queue.dequeue(), queue.enqueue(x), queue.size()
    sess = hilt.Session(graph)
    return sess, sess.stream(after, {total: after}, {total: 0}), put, size


def state(stream):
    return next(iter(stream.state.values())).numpy()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("count", [2, 60])
def test_steps_that_wait_together_are_one_batch(count):
    model = Recurrent()

    async def talk(first):
        stream = model.stream()
        return [await stream.step_async({"token:0": [(first + step) % 10]}) for step in range(4)][-1]

    async def main():
        return await asyncio.gather(*map(talk, range(count)))

    for first, result in enumerate(run(main())):
        close(result, model.after([(first + step) % 10 for step in range(4)]))
    assert model.sess.stats().batched_steps == 4 * count
    assert model.sess.stats().plans_built == 1


def test_more_steps_than_one_batch_takes_all_come_back():
    model = Recurrent()
    count = 5 * model.stream()._begin({"token:0": [0]}, None).full_size + 2

    async def talk(first):
        stream = model.stream()
        return [await stream.step_async({"token:0": [(first + step) % 10]}) for step in range(3)][-1]

    async def main():
        return await asyncio.gather(*map(talk, range(count)))

    for first, result in enumerate(run(main())):
        close(result, model.after([(first + step) % 10 for step in range(3)]))
    assert model.sess.stats().batched_steps > 2 * count


def test_a_lone_step_sets_no_timer(monkeypatch):
    model = Recurrent()

    async def main():
        monkeypatch.setattr(asyncio.get_running_loop(), "call_at", None)
        stream = model.stream()
        return [await stream.step_async({"token:0": [token]}) for token in (1, 2, 3)]

    close(run(main())[-1], model.after([1, 2, 3]))
    assert model.sess.stats().batched_steps == 0


def test_a_failure_reaches_only_its_own_caller():
    model = Recurrent()
    streams, tokens = [model.stream() for _ in range(5)], [[1], [99], [2], "bad", [3]]

    async def main():
        steps = [stream.step_async({"token:0": token}) for stream, token in zip(streams, tokens, strict=True)]
        return await asyncio.gather(*steps, return_exceptions=True)

    results = run(main())
    assert isinstance(results[1], InvalidArgumentError)
    assert "index 99 is out of range" in str(results[1])
    assert isinstance(results[3], InvalidArgumentError)
    for stream, seen in zip(streams, [[1], [], [2], [], [3]], strict=True):
        close(state(stream), model.after(seen))
        close(stream.step({"token:0": [4]}), model.after([*seen, 4]))


def test_steps_of_one_stream_take_turns_in_order():
    model = Recurrent()
    stream, tokens = model.stream(), [3, 1, 4, 1, 5, 9]

    async def main():
        tasks = [asyncio.create_task(stream.step_async({"token:0": [token]})) for token in tokens]
        await asyncio.sleep(0)
        tasks[2].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = run(main())
    assert isinstance(results[2], asyncio.CancelledError)
    close(results[-1], model.after([3, 1, 1, 5, 9]))


@pytest.mark.parametrize("turns", range(6))
def test_a_task_that_is_cancelled_at_any_moment_moves_nothing(turns):
    model = Recurrent()
    stream, other = model.stream(), model.stream()
    stream.fork().step({"token:0": [0]})

    async def main():
        tasks = [asyncio.create_task(each.step_async({"token:0": [1]})) for each in (stream, other)]
        for _ in range(turns):
            await asyncio.sleep(0)
        was_in_time = tasks[0].cancel()
        await asyncio.wait(tasks)
        assert tasks[0].cancelled() == was_in_time
        return was_in_time

    seen = [] if run(main()) else [1]
    close(state(stream), model.after(seen))
    close(state(other), model.after([1]))


async def threads_come_to_rest():
    while sum(thread.name == "hilt-async" for thread in threading.enumerate()) > len(spare_threads._idle):
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("count", [1, 3])
def test_cancelling_stops_the_work(count):
    _, stream = counting()
    streams = [stream.fork() for _ in range(count)]

    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.1):
                await asyncio.gather(*(each.step_async({"n:0": FOR_EVER}) for each in streams))
        await threads_come_to_rest()
        return [await each.step_async({"n:0": 2}) for each in streams]

    assert run(main()) == [2] * count


def test_a_step_without_end_holds_up_no_other():
    _, endless = counting()
    beside, later = endless.fork(), endless.fork()

    async def main():
        task = asyncio.create_task(endless.step_async({"n:0": FOR_EVER}))
        results = [
            await asyncio.create_task(beside.step_async({"n:0": 3})),
            await later.step_async({"n:0": 4}),
        ]
        assert task.cancel()
        return results

    assert run(main()) == [3, 4]


def test_steps_that_wait_for_a_queue_leave_the_loop_free():
    sess, stream, put, _ = consuming()

    async def main():
        tasks = [asyncio.create_task(stream.fork().step_async()) for _ in range(8)]
        await asyncio.sleep(0.02)
        assert not any(task.done() for task in tasks)
        await asyncio.gather(*(sess.run_async(put, {"x:0": x}) for x in range(8)))
        return sorted(await asyncio.gather(*tasks))

    assert run(main()) == list(range(8))


@pytest.mark.parametrize("is_filled_first", [False, True])
def test_a_cancelled_step_loses_no_element(is_filled_first):
    sess, stream, put, size = consuming()

    async def main():
        task = asyncio.create_task(stream.step_async())
        await asyncio.sleep(0.02)
        if is_filled_first:
            sess.run(put, {"x:0": 7})
            # The step takes the element, but its task gets no turn.
            while sess.run(size):
                time.sleep(0.001)
        task.cancel()
        if not is_filled_first:
            sess.run(put, {"x:0": 7})
        await asyncio.wait([task])
        assert task.cancelled()
        assert (sess.run(size), state(stream)) == (1, 0)
        return await stream.step_async()

    assert run(main()) == 7


def test_a_stream_that_this_thread_awaits_is_not_waited_for():
    sess, stream, put, _ = consuming()

    async def main():
        task = asyncio.create_task(stream.step_async())
        await asyncio.sleep(0)
        for change in (stream.step, stream.reset, lambda: sess.step_many({stream: None})):
            with pytest.raises(FailedPreconditionError, match="awaits its step"):
                change()
        assert state(stream.fork()) == 0
        sess.run(put, {"x:0": 5})
        return await task

    assert run(main()) == 5


def test_a_step_waits_for_another_threads_call_without_blocking_the_loop():
    sess, stream, put, _ = consuming()

    async def main():
        first = asyncio.create_task(asyncio.to_thread(stream.step))
        await asyncio.sleep(0.05)
        second = asyncio.create_task(stream.step_async())
        await asyncio.sleep(0.01)
        for x in (1, 10):
            await sess.run_async(put, {"x:0": x})
        return sorted([await first, await second])

    assert run(main()) == [1, 11]


def test_run_async_gives_what_run_gives():
    model = Recurrent()
    feeds = {"h:0": model.after([2]), "token:0": [3]}
    result = run(model.sess.run_async({"value": model.next, "kept": [hilt.keep(model.next)]}, feeds))
    close(result["value"], model.after([2, 3]))
    close(result["kept"][0].numpy(), model.after([2, 3]))
    with pytest.raises(InvalidArgumentError, match="must be fed"):
        run(model.sess.run_async(model.next))


def test_runs_that_wait_together_update_a_variable_in_order():
    with hilt.Graph().as_default() as graph:
        digits, x = hilt.Variable(np.int64(0)), hilt.placeholder(hilt.int64, [], "x")
        append = digits.assign(digits * 10 + x)
    sess = hilt.Session(graph)
    sess.run(digits.initializer)

    async def main():
        return await asyncio.gather(*(sess.run_async(append, {x: digit}) for digit in range(1, 6)))

    assert run(main()) == [1, 12, 123, 1234, 12345]


def test_closing_the_session_ends_what_waits():
    sess, stream, *_ = consuming()

    async def main():
        task = asyncio.create_task(stream.step_async())
        await asyncio.sleep(0.02)
        sess.close()
        await task

    with pytest.raises(CancelledError, match="closed"):
        run(main())


def test_nothing_is_kept_of_steps_that_have_ended():
    model = Recurrent()

    async def main():
        await asyncio.gather(*(model.stream().step_async({"token:0": [1]}) for _ in range(100)))
        await threads_come_to_rest()
        await asyncio.sleep(0)
        assert not [key for key in awaiting._lines if key[0] is asyncio.get_running_loop()]

    run(main())
    gc.collect()
    assert model.sess.stats().live_handles == 0


def test_a_program_may_fork_and_exit_while_a_step_waits():
    program = """if True:
        import asyncio, os, test_asyncio
        _, stream = test_asyncio.counting()
        assert asyncio.run(stream.step_async({"n:0": 2})) == 2
        if os.fork() == 0:
            os._exit(int(asyncio.run(stream.step_async({"n:0": 3}))))
        loop = asyncio.new_event_loop()
        task = loop.create_task(stream.step_async({"n:0": test_asyncio.FOR_EVER}))
        loop.run_until_complete(asyncio.sleep(0.1))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout == "5\n"


def test_a_loop_steps_again_after_ctrl_c(monkeypatch):
    model, loop, wake = Recurrent(), asyncio.new_event_loop(), awaiting._wake
    stream = model.stream()
    stream.step({model.token: [1]})

    def interrupted(batch):
        monkeypatch.setattr(awaiting, "_wake", wake)
        raise KeyboardInterrupt

    monkeypatch.setattr(awaiting, "_wake", interrupted)
    task = loop.create_task(stream.step_async({model.token: [2]}))
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(task)
    both = asyncio.gather(task, loop.create_task(model.stream().step_async({model.token: [3]})))
    results = loop.run_until_complete(asyncio.wait_for(both, 60))
    loop.close()
    np.testing.assert_allclose(results, [model.after([1, 2]), model.after([3])], atol=1e-5)


def test_an_endless_loop_with_effects_holds_up_no_other_task():
    with hilt.Graph().as_default() as graph:
        total, n = hilt.Variable(np.int64(0)), hilt.placeholder(hilt.int64, [])
        added = total.assign_add(hilt.while_loop(lambda i: i < n, lambda i: [i + 1], [np.int64(0)])[0])
    sess = hilt.Session(graph)
    sess.run(total.initializer)

    async def main():
        endless, short = (asyncio.create_task(sess.run_async(added, {n: turns})) for turns in (FOR_EVER, 3))
        result = await short
        endless.cancel()
        return result

    assert run(main()) == 3


def test_a_task_that_keeps_stepping_lets_another_thread_have_its_turn():
    model, steps, stop = Recurrent(), [], threading.Event()
    stream = model.stream()

    async def keep_stepping():
        while not stop.is_set():
            steps.append(await stream.step_async({model.token: [1]}))

    thread = threading.Thread(target=run, args=[keep_stepping()])
    thread.start()
    try:
        while not steps:
            time.sleep(0.01)
        for _ in range(20):
            stream.step({model.token: [2]}, timeout=10)
    finally:
        stop.set()
        thread.join()


def test_a_wait_for_a_queue_ends_with_its_loop():
    with hilt.Graph().as_default() as graph:
        fifo = hilt.FIFOQueue(2, [hilt.int32], [[]])
        take = fifo.dequeue()
    sess, loop = hilt.Session(graph), asyncio.new_event_loop()
    ticket = sess._begin(take, None)
    task = loop.create_task(awaiting.complete(ticket))
    loop.run_until_complete(asyncio.sleep(0.05))
    loop.set_exception_handler(lambda *_: None)
    loop.close()
    deadline = time.monotonic() + 60
    while not ticket.has_ended() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert ticket.has_ended() and not task.done()
