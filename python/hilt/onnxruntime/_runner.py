"""A loaded model on one device, which runs as strictly as onnxruntime does."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import asarray, ndarray

from hilt import _native
from hilt._graph.description import Description
from hilt._graph.graph import Graph
from hilt._runtime.session import Session
from hilt.errors import OpError
from hilt.onnxruntime import _conversion, _description, _errors, _types
from hilt.onnxruntime._description import NodeArg
from hilt.onnxruntime._environment import settings
from hilt.onnxruntime._errors import Fail, InvalidArgument, status
from hilt.onnxruntime._options import RunOptions, SessionOptions
from hilt.onnxruntime._profiler import Profiler

_MOST_CALLS = 64
_NEVER = _native.StopFlag()


class _Call:
    """The runs that have the same names of outputs and inputs.

    Like onnxruntime, it computes all the outputs unless it is `pruned`, so that one plan serves any choice.
    """

    def __init__(
        self,
        runner: Runner,
        outputs: Sequence[str],
        given: Collection[str],
        kept: Collection[str],
        pruned: bool,
    ) -> None:
        fetched = [name for name in runner.output_kinds if name in outputs or not pruned]
        self.names = [name for name in runner.input_kinds if name in given or name in runner.required]
        fetches = [_native.keep(name) if name in kept else name for name in fetched]
        self.compute: Any = runner.session.make_callable(fetches, self.names)
        # For each input, the dtype of the arrays that need no more checks than Hilt's own.
        self.dtypes = [
            None
            if name in runner.fixed or runner.input_kinds[name] == "tensor(string)"
            else _types.from_notation(runner.input_kinds[name])
            for name in self.names
        ]
        # For each output, its position among the results, and its type unless it is kept.
        positions = {name: position for position, name in enumerate(fetched)}
        self.results = [
            (positions[name], None if name in kept else runner.output_kinds[name]) for name in outputs
        ]
        self.gives_numbers = fetches == list(outputs) and all(
            _types.from_notation(runner.output_kinds[name]) not in (None, np.dtype(object))
            for name in outputs
        )


class Runner:
    """A session of `graph`, which is planned for all its outputs at once."""

    def __init__(
        self,
        graph: Graph,
        model: Description,
        device: str,
        options: SessionOptions,
        profiler: Profiler | None,
    ) -> None:
        self.inputs = [_description.input_arg(each, options) for each in model.inputs]
        self.overridable = [_description.input_arg(each, options) for each in model.overridable]
        args = [*self.inputs, *self.overridable]
        self.input_kinds = {each.name: each.type for each in args}
        self.output_kinds = {
            each.name: _description.output_kind(each, graph.get_tensor_by_name(each.name))
            for each in model.outputs
        }
        self.required = {each.name for each in self.inputs}
        # The shapes in which the options have fixed a free dimension.
        self.fixed = {
            arg.name: arg.shape
            for arg, declared in zip(args, [*model.inputs, *model.overridable], strict=True)
            if tuple(arg.shape) != (declared.shape or ())
        }
        threads = options.intra_op_num_threads if options.use_per_session_threads else settings.threads
        self.session = Session(graph, device=device, threads=threads if threads > 0 else None)
        if settings.seed is not None:
            self.session._context().seed_unseeded(settings.seed)
        self._profiler = profiler
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._whole = _Call(self, list(self.output_kinds), (), (), pruned=False)
        names = dict(zip(self.output_kinds, self._whole.compute._prepare(), strict=False))
        self.outputs = [
            NodeArg(
                each.name,
                self.output_kinds[each.name],
                _description.output_shape(
                    each,
                    graph.get_tensor_by_name(each.name),
                    names.get(each.name, []),
                    options,
                    bool(model.overridable),
                ),
            )
            for each in model.outputs
        ]

    def check_given(self, names: Collection[str]) -> None:
        """Raises `ValueError` unless `names` has every input that is not optional."""
        if missing := [
            each.name
            for each in self.inputs
            if each.name not in names and not each.type.startswith("optional")
        ]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(names)}).")

    def _call(
        self, outputs: Sequence[str], feeds: Mapping[str, Any], kept: Collection[str], pruned: bool
    ) -> _Call:
        self.check_given(feeds.keys())
        if not all(isinstance(name, str) for name in (*outputs, *feeds)):
            raise TypeError("the names of outputs and inputs must be strings")
        for name in feeds:
            if name not in self.input_kinds:
                raise status(
                    InvalidArgument, f"Invalid input name: {name!r}; the model has {list(self.input_kinds)}"
                )
        for name in outputs:
            if name not in self.output_kinds:
                raise status(
                    InvalidArgument, f"Invalid output name: {name!r}; the model has {list(self.output_kinds)}"
                )
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        return _Call(self, outputs or [each.name for each in self.outputs], feeds.keys(), kept, pruned)

    def _feed(self, value: Any, name: str) -> Any:
        kind = self.input_kinds[name]
        if value is None and not kind.startswith("optional"):
            raise status(Fail, f"Missing Input: {name}")
        feed = _conversion.to_feed(value, name, kind, self.session)
        for size, fixed in zip(getattr(feed, "shape", ()), self.fixed.get(name, ()), strict=False):
            if isinstance(fixed, int) and size != fixed:
                raise status(
                    InvalidArgument, f"input {name!r} must have shape {self.fixed[name]}, not {feed.shape}"
                )
        return feed

    def run(
        self,
        outputs: tuple[str, ...],
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        kept: tuple[str, ...] = (),
    ) -> list[Any]:
        """Returns `outputs`, by default all. Those that are `kept` come as handles."""
        if self.overridable:
            feeds = {
                name: value for name, value in feeds.items() if value is not None or name in self.required
            }
        if options is not None and not isinstance(options, RunOptions):
            raise TypeError(f"run_options must be RunOptions, not {type(options).__name__}")
        pruned = options is not None and options.only_execute_path_to_fetches
        key = (outputs, kept, pruned, *feeds.keys())
        if (call := self._calls.get(key)) is None:
            call = self._calls[key] = self._call(outputs, feeds, kept, pruned)
        values = list(map(feeds.get, call.names))
        try:
            for index, dtype in enumerate(call.dtypes):
                value = values[index]
                if type(value) is not ndarray or value.dtype is not dtype:
                    values[index] = self._feed(value, call.names[index])
            if options is None and self._profiler is None:
                results = call.compute(*values)
            else:
                results = self._run_watched(call, values, options)
        except OpError as error:
            raise _errors.at_run(error) from error
        if call.gives_numbers:
            return list(map(asarray, results))
        return [
            results[at] if kind is None else _conversion.to_result(results[at], kind)
            for at, kind in call.results
        ]

    def _run_watched(self, call: _Call, values: list[Any], options: RunOptions | None) -> Any:
        profiler, start = self._profiler, time.perf_counter()
        stop = _NEVER if options is None else options._stop
        results, timings = call.compute._call_until(values, stop, profiler is not None and profiler.is_on)
        if profiler and timings:
            profiler.add_run(start, *timings)
        return results
