"""The graph and session that apply where none is named."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from hilt.errors import UnimplementedError

if TYPE_CHECKING:
    from hilt._graph.graph import Graph
    from hilt._runtime.session import Session

T = TypeVar("T")


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.sessions: list[Session] = []


stacks = _Stacks()
# The graph of every thread that has no other, once TensorFlow 1 code has turned eager execution off.
fallback: Graph | None = None


@contextlib.contextmanager
def pushed(stack: list[T], item: T) -> Iterator[T]:
    stack.append(item)
    try:
        yield item
    finally:
        stack.pop()


def graph() -> Graph:
    if stacks.graphs:
        return stacks.graphs[-1]
    if fallback is None:
        message = "ops cannot run eagerly in this version: build them inside `with graph.as_default():`"
        raise UnimplementedError(None, None, message)
    return fallback


def session(given: Session | None) -> Session:
    if given is None and not stacks.sessions:
        raise ValueError("there is no default session: pass one as `session`")
    return given or stacks.sessions[-1]
