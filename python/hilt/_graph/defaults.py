"""Where this thread's ops go: to a graph, or at once to an eager context. Also its session and tapes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from hilt import _native

if TYPE_CHECKING:
    from hilt._eager.context import Context
    from hilt._gradients.tape import GradientTape
    from hilt._graph.graph import Graph
    from hilt._runtime.session import Session


class Scope(NamedTuple):
    """One block: a graph's or, without one, a context's."""

    graph: Graph | None
    context: Context | None


class _State(threading.local):
    scopes: tuple[Scope, ...] = ()
    sessions: tuple[Session, ...] = ()
    tapes: tuple[GradientTape, ...] = ()
    # Those of eager ops. A graph has its own.
    device: str | None = None
    prefix = container = ""


state = _State()
# The graph of every thread that is in no block, once TensorFlow 1 code has turned eager execution off.
_fallback: Graph | None = None
_fallback_pins: object = None


def change(field: str, value: Any) -> None:
    """Sets a field of this thread's state, and tells the native operators."""
    setattr(state, field, value)
    graph, context = state.scopes[-1] if state.scopes else (None, None)
    _native.set_scope(
        context._native if context else None, state.device, graph is not None or bool(state.tapes)
    )


@contextlib.contextmanager
def setting(field: str, value: Any) -> Iterator[None]:
    before = getattr(state, field)
    change(field, value)
    try:
        yield
    finally:
        change(field, before)


def push(stack: str, entry: object) -> None:
    change(stack, (*getattr(state, stack), entry))


def remove(stack: str, entry: object) -> None:
    """Takes out the last place of `entry`. It may not be the top: an interactive session heeds no block."""
    entries = getattr(state, stack)
    for place in [place for place, other in enumerate(entries) if other is entry][-1:]:
        change(stack, entries[:place] + entries[place + 1 :])


@contextlib.contextmanager
def pushing(stack: str, entry: object) -> Iterator[None]:
    push(stack, entry)
    try:
        yield
    finally:
        remove(stack, entry)


@contextlib.contextmanager
def building(graph: Graph) -> Iterator[Graph]:
    _pins = graph._live.pins()
    with pushing("scopes", Scope(graph, context())):
        yield graph


def lifted() -> contextlib.AbstractContextManager[None]:
    """Returns a context that leaves the functions and loops being traced, for what must outlive them."""
    scopes = state.scopes
    while scopes and scopes[-1].graph is not None and scopes[-1].graph._is_body:
        scopes = scopes[:-1]
    return setting("scopes", scopes)


def set_fallback(graph: Graph | None) -> None:
    global _fallback, _fallback_pins
    _fallback, _fallback_pins = graph, graph and graph._live.pins()
    _native.build_graphs_by_default(graph is not None)


def has_fallback() -> bool:
    return _fallback is not None


def graph() -> Graph | None:
    """The graph that ops are added to, or `None` if they run at once."""
    scopes = state.scopes
    return scopes[-1].graph if scopes else _fallback


def context() -> Context | None:
    """The session's context that eager ops run in, or `None` for the default one."""
    return state.scopes[-1].context if state.scopes else None


def session(given: Session | None) -> Session:
    if given is None and not state.sessions:
        raise ValueError("there is no default session: pass one as `session`")
    return given or state.sessions[-1]


def executing_eagerly() -> bool:
    """Returns whether an op without a graph's tensors among its operands would run at once."""
    return graph() is None
