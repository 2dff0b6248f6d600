"""The graphs of traced functions and of loops, which take what they use from outside as parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Self

from hilt import _native
from hilt._graph import building
from hilt._graph.dtypes import DType, resource
from hilt._graph.graph import Graph, Operation
from hilt._graph.shapes import TensorShape
from hilt._graph.tensor import GraphTensor, Tensor


class Body(Graph):
    """A graph that is traced once, within `parent` or within eager code."""

    _is_body = True

    def __new__(cls, parent: Graph | None, is_loop: bool, makes_locals: bool = False) -> Self:
        return super().__new__(cls)

    def __init__(self, parent: Graph | None, is_loop: bool, makes_locals: bool = False) -> None:
        super().__init__()
        self._parent, self._is_loop = parent, is_loop
        self._in_function = not is_loop or (parent is not None and parent._in_function)
        # Whether a resource made here is a new one in each call, rather than one that outlives the trace.
        self._makes_locals = makes_locals
        self._locals: list[Any] = []
        self._has_lifted = False
        # What tells a function's seeded ops apart: first those of a dropped trace that it replaces.
        self._earlier_readers: Iterator[int] = iter(())
        self._readers: list[int] = []
        # The handles of the trainable variables that it reads, as its caller knows them.
        self._trainable: dict[Any, Any] = {}
        self._outer_controls: list[Operation | GraphTensor] = []

    def _lineage(self) -> Iterator[Graph]:
        """Itself, and the graphs around it."""
        graph: Graph | None = self
        while graph is not None:
            yield graph
            graph = graph._parent if isinstance(graph, Body) else None

    def _parameter(self, dtype: DType, shape: TensorShape, name: str) -> GraphTensor:
        with self._only_within():
            return building.add_placeholder(self, dtype, shape, name)

    def _capture(self, source: Any) -> Tensor:
        """Returns what stands here for an outer tensor, or for the handle of a graph's resource."""
        if isinstance(source, _native.EagerBase):
            return super()._capture(source)
        if id(source) not in self._captured:
            building.check_in_scope(source.graph, source)
            types = (
                (source.dtype, source.shape) if isinstance(source, Tensor) else (resource, TensorShape([]))
            )
            self._captured[id(source)] = source, self._parameter(*types, "captured")._position
        return self._tensor(self._captured[id(source)][1])

    def _local_controls(self, controls: Iterable[Any]) -> list[Any]:
        local: list[Any] = []
        for item in super()._local_controls(controls):
            foreign = isinstance(item, Operation | GraphTensor) and item.graph is not self
            (self._outer_controls if foreign else local).append(item)
        return local

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[list[Operation]]:
        """Adds ops here. Afterwards, the list holds the last of their effects, if they have any."""
        targets: list[Operation] = []
        with self.as_default(), self._scope.setting("last_effect", None):
            yield targets
            targets += [self._scope.last_effect] if self._scope.last_effect else []
