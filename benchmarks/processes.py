"""Run code in processes of its own, so that engines share no threads, allocator or imports."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

T = TypeVar("T")

# Long enough to span several scheduler ticks, at which other threads' CPU time is counted.
QUIET_SECONDS = 0.03
QUIET_CPU_SHARE = 0.05
PATIENCE_SECONDS = 10

# These pin OpenBLAS to kernels or a cache size that may not be this CPU's.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
SET = {"JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


class BenchmarkError(RuntimeError):
    """A measurement could not be made, or its result was wrong."""


def prepare_environment() -> None:
    """Set the environment that every process started from now on inherits."""
    for name in UNSET:
        os.environ.pop(name, None)
    os.environ.update(SET)


def wait_until_quiet() -> None:
    """Wait for this process's thread pools to stop spinning."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - used < QUIET_CPU_SHARE * QUIET_SECONDS:
            return
    raise BenchmarkError(f"threads still spin {PATIENCE_SECONDS} s after the last run")


class Worker:
    """A fresh process that builds an object with `setup` and applies functions to it on request.

    It answers only once its threads are idle, so it takes no CPU time from the worker that is timed next.
    """

    def __init__(self, name: str, setup: Callable[[], object]) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, setup), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def apply(self, function: Callable[..., T], *args: object) -> T:
        """Return `function(the object, *args)`, as computed in the worker."""
        try:
            self._pipe.send((function, args))
            value: T
            value, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise BenchmarkError(f"{self.name}: process died with status {self._process.exitcode}") from None
        if error:
            raise BenchmarkError(f"{self.name}: {error}")
        return value


def in_fresh_process(name: str, function: Callable[[], T]) -> T:
    """Return `function()`, as computed in a process that has done nothing else."""
    with Worker(name, function) as worker:
        value: T = worker.apply(_itself)
        return value


def _itself(value: Any) -> Any:
    return value


def _serve(pipe: Connection, setup: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    try:
        function, args = pipe.recv()
        subject = setup()
        while True:
            value = function(subject, *args)
            wait_until_quiet()
            pipe.send((value, None))
            function, args = pipe.recv()
    except EOFError:
        return
    except Exception as error:
        pipe.send((None, f"{type(error).__name__}: {error}"))
