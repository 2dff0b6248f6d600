"""How a graph keeps its own tensors, ops and variables.

Each of those keeps its graph alive. A graph that held them would be a cycle, and a dropped model would keep
its memory until Python next collects cycles. So a graph holds records, and makes an object from one whenever
none is alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from hilt._graph.graph import Graph

T = TypeVar("T")


class Pins(list[Any]):
    """While someone holds it, it holds each object that its graph makes, so that none is made twice."""


class Live(dict[Hashable, Callable[[], Any]]):
    """The one object for each of a graph's keys, for as long as something else holds that."""

    _pins: Callable[[], Pins | None] = type(None)

    def find(self, key: Hashable) -> Any:
        reference = self.get(key)
        return reference and reference()

    def add(self, key: Hashable, made: T) -> T:
        """Returns `made`, unless another thread has made one first."""
        new = weakref.ref(made)
        while (live := (seen := self.setdefault(key, new))()) is None:
            # No call comes between the test and the assignment, so no other thread does.
            if self[key] is seen:
                self[key] = new
        if (pins := self._pins()) is not None:
            pins.append(live)
        return live  # type: ignore[no-any-return]

    def pins(self) -> Pins:
        if (pins := self._pins()) is None:
            pins = Pins()
            self._pins = weakref.ref(pins)
        return pins


class Record(NamedTuple):
    """What a graph holds in place of an object: `make(graph, key)` gives that."""

    make: Callable[[Any, Any], Any]
    key: Any


class Element:
    """Something that may refer to a graph."""

    __slots__ = ()

    def _record_for(self, graph: Graph) -> Record | None:
        """Its record, if it refers to `graph`."""
        raise NotImplementedError


def record(graph: Graph, value: Any) -> Any:
    """Returns what `graph` should hold for `value`."""
    return (isinstance(value, Element) and value._record_for(graph)) or value


def restore(graph: Graph, held: Any) -> Any:
    return held.make(graph, held.key) if type(held) is Record else held


def record_all(graph: Graph, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record(graph, value) for name, value in values.items()}


def restore_all(graph: Graph, held: Mapping[str, Any]) -> dict[str, Any]:
    return {name: restore(graph, value) for name, value in held.items()}


_ELEMENTS = ("_handle", "_element", "_initializer", "_initial_value")


class Member(Element):
    """A variable or a queue. Its graph's elements are in slots, which are all set before it is recorded."""

    __slots__ = (*_ELEMENTS, "_graph", "_state", "__dict__", "__weakref__")
    _graph: Graph | None
    _state: _State

    def _record_for(self, graph: Graph) -> Record | None:
        if self._graph is not graph:
            return None
        if not hasattr(self, "_state"):
            self._state = _State(graph, self)
            graph._live.add(self._state, self)
        return Record(_revive, self._state)


class _State:
    def __init__(self, graph: Graph, member: Member) -> None:
        elements = {name: getattr(member, name) for name in _ELEMENTS if hasattr(member, name)}
        self.kind, self.attributes, self.elements = type(member), vars(member), record_all(graph, elements)


def _revive(graph: Graph, state: _State) -> Any:
    if (member := graph._live.find(state)) is not None:
        return member
    member = object.__new__(state.kind)
    member.__dict__, member._graph, member._state = state.attributes, graph, state
    for name, value in restore_all(graph, state.elements).items():
        setattr(member, name, value)
    return graph._live.add(state, member)
