"""Fixtures shared by the runtime's contract tests."""

import contextlib
import subprocess
import sys
import textwrap

import pytest

import hilt


@pytest.fixture
def graph():
    """A new graph, the default one for the length of the test."""
    with hilt.Graph().as_default() as g:
        yield g


@pytest.fixture
def sess(graph):
    """A session on `graph`; the test adds its nodes afterwards."""
    with hilt.Session(graph) as session:
        yield session


@pytest.fixture
def traffic(sess):
    """`with traffic(to_host=8):` asserts exactly which bytes `sess` moves inside the block."""

    @contextlib.contextmanager
    def expect(*, to_device=0, to_host=0, between=0):
        before = sess.stats()
        yield
        after = sess.stats()
        assert {
            "to_device": after.bytes_to_device - before.bytes_to_device,
            "to_host": after.bytes_to_host - before.bytes_to_host,
            "between": after.bytes_between_devices - before.bytes_between_devices,
        } == {"to_device": to_device, "to_host": to_host, "between": between}

    return expect


@pytest.fixture
def python():
    """Runs a program in a new interpreter and returns the lines that it printed."""

    def run(source):
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run
