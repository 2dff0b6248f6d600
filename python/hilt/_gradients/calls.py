"""Calling a traced function from eager code, and the gradient of such a call."""

from __future__ import annotations

from collections.abc import Sequence

from hilt import _native
from hilt._gradients import sparse
from hilt._gradients.applications import walk
from hilt._gradients.backprop import Application, Gradients, backprop
from hilt._graph import defaults
from hilt._graph.building import add_placeholder
from hilt._graph.graph import Graph, Operation
from hilt._graph.tensor import GraphTensor, Tensor
from hilt.errors import _unsupported


class Callee:
    """Part of a graph, from `params` to `results`. `constants` pairs eager tensors with their nodes there.

    Without `targets` it is a gradient: it computes the forward pass again, with what its effects gave then.
    """

    def __init__(
        self,
        graph: Graph,
        params: Sequence[Tensor],
        constants: Sequence[tuple[Tensor, GraphTensor]],
        results: Sequence[Tensor],
        targets: Sequence[Operation] | None,
    ) -> None:
        self.graph, self.params, self.constants, self.layout = (
            graph,
            params,
            constants,
            sparse.Layout(results),
        )
        self.results = self.layout.flatten(results)
        self._native = _native.Function(graph, params, self.results, targets or [], targets is None)
        self._gradients: dict[object, tuple[Callee, list[int]]] = {}

    def call(self, args: list[Tensor], journal: _native.Journal | None = None) -> list[Tensor]:
        if not defaults.state.tapes:
            return self.layout.unflatten(self._native.call(args, journal))
        if journal is None:
            outputs, journal = self._native.record(args)
        else:
            outputs = self._native.call(args, journal)
        application = _Call(self, args, outputs, journal)
        for tape in defaults.state.tapes:
            tape._saw_call(application)
        return self.layout.unflatten(list(outputs))

    def gradient(self, wanted: list[int], given: list[int]) -> tuple[Callee, list[int]]:
        """The callee that also takes the gradients of the results `given`, and the inputs it reaches."""
        key = tuple(wanted), tuple(given)
        if key not in self._gradients:
            inputs, ys = (
                [*self.params, *(node for _, node in self.constants)],
                [self.results[index] for index in given],
            )
            with self.graph.as_default():
                dys = [add_placeholder(self.graph, y.dtype, y.shape, "dy") for y in ys]
                found = backprop(
                    walk(ys, [None])[0], zip(ys, dys, strict=True), [inputs[index] for index in wanted]
                )
            reached = {index: dx for index, dx in zip(wanted, found, strict=True) if dx is not None}
            callee = Callee(self.graph, [*self.params, *dys], self.constants, list(reached.values()), None)
            self._gradients[key] = callee, list(reached)
        return self._gradients[key]


class _Call(Application):
    def __init__(
        self, callee: Callee, args: list[Tensor], outputs: list[Tensor], journal: _native.Journal
    ) -> None:
        self.callee, self.args, self.journal = callee, args, journal
        self.inputs, self.outputs = args + [source for source, _ in callee.constants], outputs

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        if defaults.graph() is not None:
            raise _unsupported("tracing the gradient of a call that ran eagerly")
        given = {index: dy for index, dy in enumerate(gradients) if dy is not None}
        callee, reached = self.callee.gradient(wanted, list(given))
        return dict(zip(reached, callee.call([*self.args, *given.values()], self.journal), strict=True))
