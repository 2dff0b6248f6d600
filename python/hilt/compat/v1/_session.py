"""The global graph, and sessions that become the default."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import hilt
from hilt._graph import defaults, nests
from hilt._graph.building import refuse
from hilt._native import PartialRun
from hilt._protos.schema import GraphDef
from hilt.compat.v1._config import ConfigProto, RunOptions
from hilt.errors import _invalid

_global_graph = hilt.Graph()


def disable_eager_execution() -> None:
    """Makes ops outside any graph's block go to the global graph."""
    defaults.set_fallback(_global_graph)


def disable_v2_behavior() -> None:
    """The same as `disable_eager_execution`."""
    disable_eager_execution()


def get_default_graph() -> hilt.Graph:
    """Returns the graph of this thread's innermost block, or else the global one."""
    return next((scope.graph for scope in reversed(defaults.state.scopes) if scope.graph), _global_graph)


def get_default_session() -> hilt.Session | None:
    """Returns the session of this thread's innermost block, if there is one."""
    return defaults.state.sessions[-1] if defaults.state.sessions else None


def reset_default_graph() -> None:
    """Replaces the global graph with an empty one."""
    global _global_graph
    if defaults.state.scopes:
        raise AssertionError("the default graph cannot be reset inside a graph's or a session's block")
    _global_graph = hilt.Graph()
    defaults.set_fallback(_global_graph if defaults.has_fallback() else None)


class Session(hilt.Session):
    """A `hilt.Session` whose `with` block also makes it and its graph the defaults."""

    _timeout_in_ms: int
    _blocks: contextlib.ExitStack

    def __new__(
        cls, target: str = "", graph: hilt.Graph | None = None, config: ConfigProto | None = None
    ) -> Self:
        if not isinstance(config := config or ConfigProto(), ConfigProto):
            raise TypeError(f"expected a ConfigProto of hilt.compat.v1, but got {type(config).__name__}")
        refuse(target=target)
        session = super().__new__(
            cls, graph or get_default_graph(), threads=config.intra_op_parallelism_threads or None
        )
        if config.allow_soft_placement:
            session._place_softly()
        session._timeout_in_ms = config.operation_timeout_in_ms
        session._blocks = contextlib.ExitStack()
        return session

    def run(  # type: ignore[override]
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        options: RunOptions | None = None,
        run_metadata: None = None,
    ) -> Any:
        """`hilt.Session.run`, with TensorFlow 1's arguments. Of `options`, `timeout_in_ms` is supported."""
        return self._run_v1(fetches, feed_dict, options, run_metadata)

    @property
    def graph_def(self) -> GraphDef:
        """Its graph's `as_graph_def()`."""
        return self.graph.as_graph_def()

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        """As `hilt.Session.make_callable`; with `accept_options`, the function also takes those of `run`."""
        plain = super().make_callable(fetches, feed_list)
        if not (accept_options or self._timeout_in_ms):
            return plain
        keys = list(feed_list or [])

        def call(*values: Any, options: RunOptions | None = None, run_metadata: None = None) -> Any:
            if len(values) != len(keys):
                raise TypeError(f"expected {len(keys)} arguments, but got {len(values)}")
            return self.run(fetches, dict(zip(keys, values, strict=True)), options, run_metadata)

        return call

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> PartialRun:
        """Returns the handle of a run that is fed and fetched in several parts."""
        return PartialRun(self, fetches, nests.leaves(feeds))

    def partial_run(
        self, handle: PartialRun, fetches: Any, feed_dict: Mapping[Any, Any] | None = None
    ) -> Any:
        """Returns `fetches`, running only what no earlier part has. Each feed and each fetch is used once."""
        if not isinstance(handle, PartialRun) or handle.session is not self:
            raise _invalid("expected a handle from this session's partial_run_setup")
        return handle.run(fetches, feed_dict, self._timeout_in_ms / 1000 or None)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Returns a context in which `Tensor.eval` and `Operation.run` use this session."""
        with defaults.pushing("sessions", self):
            yield self

    def __enter__(self) -> Self:
        self._blocks.enter_context(self.graph.as_default())
        self._blocks.enter_context(self.as_default())
        return self

    def __exit__(self, *error: object) -> None:
        self._blocks.close()
        self.close()


class InteractiveSession(Session):
    """A `Session` that is this thread's default one until it is closed, as is a `graph` that it is given."""

    def __init__(
        self, target: str = "", graph: hilt.Graph | None = None, config: ConfigProto | None = None
    ) -> None:
        self._scope = defaults.Scope(graph, defaults.context())
        defaults.push("sessions", self)
        if graph is not None:
            defaults.push("scopes", self._scope)

    def close(self) -> None:
        """Closes it, and makes the session and the graph before it the defaults."""
        defaults.remove("sessions", self)
        defaults.remove("scopes", self._scope)
        super().close()
