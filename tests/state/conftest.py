"""Fixtures shared by the tests of variables and queues."""

import faulthandler
import signal
import sys
import threading
from concurrent.futures import Future

import pytest

import hilt

PATIENCE = 60


@pytest.fixture(autouse=True)
def no_hanging():
    """Fails a test that waits too long, and ends the process if even a signal cannot stop it."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(PATIENCE)
    faulthandler.dump_traceback_later(2 * PATIENCE, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture
def sess():
    """A session with one thread, on a new graph that is the default one for the length of the test."""
    with hilt.Graph().as_default() as graph, hilt.Session(graph, threads=1) as session:
        yield session


@pytest.fixture
def spawn():
    """`spawn(work, *arguments)` returns a future. Its thread cannot keep the process from ending."""

    def start(work, *arguments):
        future = Future()

        def run():
            try:
                future.set_result(work(*arguments))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start
