"""Graphs, their nodes, and the scopes in which nodes are added."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from hilt import _native
from hilt._graph import defaults
from hilt._graph.tensor import Tensor
from hilt.errors import InvalidArgumentError

if TYPE_CHECKING:
    from hilt._runtime.session import Session

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Scope(threading.local):
    """What each new node of one thread inherits."""

    prefix = ""
    device: str | None = None
    controls: tuple[Operation | Tensor, ...] = ()
    branch: tuple[_native.Choice, bool] | None = None

    @contextlib.contextmanager
    def setting(self, field: str, value: Any) -> Iterator[Any]:
        before = getattr(self, field)
        setattr(self, field, value)
        try:
            yield value
        finally:
            setattr(self, field, before)


def _calling_line() -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{ascii(frame.f_code.co_filename)[1:-1]}:{frame.f_lineno}" if frame else None


class Graph(_native.GraphBase):
    """Named ops and the tensors between them. It only grows, and any number of sessions may run it.

    A graph from `hilt.load` has its file's `inputs` and `outputs`, by name.
    """

    def __new__(cls) -> Self:
        return super().__new__(cls)

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.signatures: dict[str, Any] = {}
        self.seed: int | None = None
        self._operations: dict[int, Operation] = {}
        self._scope = _Scope()
        self._scope_names: dict[str, int] = {}
        self._finalized = False

    def as_default(self) -> AbstractContextManager[Graph]:
        """Returns a context in which this thread's ops are added to this graph."""
        return defaults.pushed(defaults.stacks.graphs, self)

    def name_scope(self, name: str | None) -> AbstractContextManager[str]:
        """Returns a context that puts `name/` before new ops' names. One that ends in `/` is used whole."""
        if name and not name.endswith("/"):
            wanted = name = self._scope.prefix + name
            while name in self._scope_names:
                self._scope_names[wanted] += 1
                name = f"{wanted}_{self._scope_names[wanted]}"
            self._scope_names[name] = 0
            name += "/"
        return self._scope.setting("prefix", name or "")

    def device(self, device_name: str | None) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run on that device; with `None`, on their session's own."""
        return self._scope.setting("device", _native.device_name(device_name) if device_name else None)

    def control_dependencies(
        self, control_inputs: Iterable[Operation | Tensor] | None
    ) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run only after `control_inputs`. `None` clears the outer ones."""
        controls = () if control_inputs is None else (*self._scope.controls, *control_inputs)
        return self._scope.setting("controls", controls)

    def finalize(self) -> None:
        """Makes adding an op an error from now on."""
        self._finalized = True

    @property
    def finalized(self) -> bool:
        """Whether `finalize` has been called."""
        return self._finalized

    def get_operations(self) -> list[Operation]:
        """Returns every op, each after its inputs."""
        return [self._operation(node) for node in range(self._node_count())]

    def get_operation_by_name(self, name: str) -> Operation:
        """Returns the op called `name`, or raises `KeyError`."""
        node = self._find_node(name)
        if node is None:
            raise KeyError(f"the graph has no op named {name!r}")
        return self._operation(node)

    def get_tensor_by_name(self, name: str) -> Tensor:
        """Returns the tensor called `name`, or raises `KeyError` with the nearest names."""
        try:
            return self._tensor(self._find_tensor(name))
        except InvalidArgumentError as error:
            raise KeyError(error.message) from None

    def _operation(self, node: int) -> Operation:
        return self._operations.get(node) or self._operations.setdefault(node, Operation(self, node))

    def _tensor(self, position: tuple[int, int]) -> Tensor:
        return self._operation(position[0])._outputs[position[1]]

    def _site(self, name: str) -> _native.Site:
        """Where a node called `name` would be added now."""
        if self._finalized:
            raise RuntimeError("the graph is finalized, so no op can be added")
        scope = self._scope
        full_name = name[:-1] if name.endswith("/") else scope.prefix + name
        return full_name, scope.controls, scope.device, scope.branch, _calling_line()


class Operation(_native.NodeBase):
    """One node of a graph. Fetching it runs it and gives `None`."""

    def __init__(self, graph: Graph, node: int) -> None:
        self._graph = graph
        self._outputs = tuple(Tensor(self, index) for index in range(self._edges()[2]))

    @property
    def graph(self) -> Graph:
        """The graph that it is in."""
        return self._graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that it reads."""
        return tuple(map(self._graph._tensor, self._edges()[0]))

    @property
    def control_inputs(self) -> list[Operation]:
        """The ops that must run before it."""
        return list(map(self._graph._operation, self._edges()[1]))

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that it gives."""
        return list(self._outputs)

    def run(self, feed_dict: Mapping[Any, Any] | None = None, session: Session | None = None) -> None:
        """Runs it in `session`, or in the default one."""
        defaults.session(session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<hilt.Operation {self.name!r} type={self.type!r}>"


def name_scope(name: str) -> AbstractContextManager[str]:
    """Returns a context that puts `name/` before the names of new ops."""
    return defaults.graph().name_scope(name)


def device(device_name: str | None) -> AbstractContextManager[Any]:
    """Returns a context whose new ops run on that device, such as `"cpu:1"`."""
    return defaults.graph().device(device_name)


def control_dependencies(control_inputs: Iterable[Operation | Tensor] | None) -> AbstractContextManager[Any]:
    """Returns a context whose new ops run only after `control_inputs`. `None` clears the outer ones."""
    controls = None if control_inputs is None else list(control_inputs)
    graph = (
        controls[0].graph if controls and isinstance(controls[0], Operation | Tensor) else defaults.graph()
    )
    return graph.control_dependencies(controls)
