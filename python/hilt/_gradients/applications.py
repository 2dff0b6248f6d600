"""The gradients of ops, branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from hilt import _native
from hilt._gradients import sparse
from hilt._gradients.backprop import Application, Gradients, backprop
from hilt._graph import defaults, dtypes
from hilt._graph.bodies import Body
from hilt._graph.building import add_placeholder, apply, execute, native_types
from hilt._graph.graph import Graph, Operation
from hilt._graph.shapes import TensorShape
from hilt._graph.tensor import GraphTensor, Tensor
from hilt._ops.creation import fill, zeros_like
from hilt._state.resources import Resource
from hilt.errors import _unsupported

# These give a variable's value, so its handle takes their gradient.
_READS = {"ReadVariableOp", "ReadVariableRef", "VariableV2"}
_READS |= {"InitializeVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}


def branches_around(graph: Graph, branch: _native.Side) -> list[_native.Side]:
    """`branch` and those around it, out to `None`."""
    return [None] if branch is None else [branch, *branches_around(graph, graph._branch_around(branch[0]))]


def walk(
    results: Iterable[Tensor], within: Collection[_native.Side]
) -> tuple[list[Application], list[Tensor]]:
    """The applications in the branches `within` that `results` come from, and what they use from others."""
    applications: dict[Operation, Application] = {}
    imports: dict[int, Tensor] = {}
    pending = list(results)
    while pending:
        tensor = pending.pop()
        if tensor.op._branch not in within:
            imports[id(tensor)] = tensor
        elif tensor.op not in applications:
            applications[tensor.op] = application_of(tensor.op)
            pending += applications[tensor.op].inputs
    nodes = sorted(applications, key=lambda node: node._number)
    return [applications[node] for node in nodes], list(imports.values())


def walk_outward(results: list[Tensor]) -> tuple[list[Application], list[Tensor]]:
    """As `walk` from where ops are added now, and on through what the graphs there have captured."""
    applications: list[Application] = []
    hidden: list[Tensor] = []
    while graphs := {y.graph for y in results if isinstance(y, GraphTensor)}:
        graph = max(graphs, key=lambda graph: len(list(graph._lineage())) if isinstance(graph, Body) else 0)
        here = [y for y in results if getattr(y, "graph", None) is graph]
        local, imports = walk(here, branches_around(graph, graph._scope.branch))
        used = {id(y) for application in local for y in application.outputs}
        links = [_Capture(origin(source), y) for source, y in graph._captures.values() if id(y) in used]
        results = [y for y in results if getattr(y, "graph", None) is not graph]
        results += [link.inputs[0] for link in links]
        applications, hidden = [*links, *local, *applications], hidden + imports
    return applications, hidden


def origin(source: Tensor | Resource) -> Tensor:
    """What takes the gradient of a tensor or a variable, where that was made."""
    return source._handle if isinstance(source, Resource) else source


class _Capture(Application):
    def __init__(self, outer: Tensor, inner: Tensor) -> None:
        self.inputs, self.outputs = [outer], [inner]

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        return {index: dy for index, dy in enumerate(gradients) if dy is not None}


def application_of(node: Operation) -> Application:
    if node._choice():
        return _Choice(node)
    kind = node._kind()
    return (_Loop if kind.is_loop else OpApplication)(kind, node.inputs, node.outputs)


def _visible(tensor: Tensor) -> Tensor:
    """Returns `tensor` for use here. One inside an earlier choice becomes one more of its results."""
    if not isinstance(tensor, GraphTensor):
        return tensor
    graph = tensor.graph
    here = branches_around(graph, graph._scope.branch)
    while (branch := tensor.op._branch) is not None and branch not in here:
        if tensor._position not in graph._escapes:
            (choice, when), shape = branch, tensor.shape
            with graph._only_within((choice, not when)):
                sizes = [size or 0 for size in shape] if shape.rank is not None else []
                absent = zeros_like(fill(sizes, False), tensor.dtype)
            with graph._only_within(graph._branch_around(choice)):
                types = native_types([(tensor.dtype, shape)])
                then, otherwise = (tensor, absent) if when else (absent, tensor)
                node = graph._add_if(choice, [then], [otherwise], types, graph._site("forward"))
            graph._escapes[tensor._position] = graph._added(node)._number, 0
        tensor = graph._tensor(graph._escapes[tensor._position])
    return tensor


def _zero_gradient(x: Tensor, like: Tensor) -> Tensor:
    """Zeros in the place of `like`, which is a gradient of `x`."""
    if x.dtype is not dtypes.resource:
        return zeros_like(_visible(x))
    types = native_types([(dtypes.int64, TensorShape([like.shape.rank]))])
    return zeros_like(fill(apply("VariableShape", [_visible(x)], types=types), False), like.dtype)


def _declared(x: Tensor, gradient: Tensor) -> tuple[dtypes.DType, TensorShape]:
    return gradient.dtype, (gradient if x.dtype is dtypes.resource else x).shape


@functools.lru_cache(maxsize=1024)
def _eager_gradient(kind: _native.Op, *arguments: Sequence[int]) -> tuple[_native.Op, list[int]]:
    return kind.gradient(*arguments)


class OpApplication(Application):
    """One op, in a graph or run at once."""

    def __init__(self, kind: _native.Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.kind, self.inputs, self.outputs = kind, inputs, outputs

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        given = {index: dy for index, dy in enumerate(gradients) if dy is not None}
        if self.kind.type in _READS or (
            self.kind.type == "Identity" and self.inputs[0].dtype is dtypes.resource
        ):
            return {0: given[0]} if 0 in wanted else {}
        if not self.kind.is_rule:
            return {}
        derive = _eager_gradient if defaults.graph() is None else _native.Op.gradient
        codes = tuple(x.dtype.as_datatype_enum for x in self.inputs)
        kind, reached = derive(self.kind, codes, tuple(wanted), tuple(given))
        if not reached:
            return {}
        types = ((self.inputs[index].dtype, self.inputs[index].shape) for index in reached)
        inputs, dys = list(map(_visible, self.inputs)), list(given.values())
        found = execute(kind, [*inputs, *dys], None, types).outputs
        return {
            index: sparse.with_rows(dx, sparse.rows_behind(self.kind.type, inputs, index, dys[0]))
            for index, dx in zip(reached, found, strict=True)
        }


class _Choice(Application):
    """An `If`. Its gradient is another choice on the same predicate."""

    def __init__(self, node: Operation) -> None:
        self.node, self.outputs = node, node.outputs
        choice, positions = node._choice() or (0, [])
        self.results = [[node.graph._tensor(position) for position in side] for side in positions]
        walked = [walk(results, [(choice, bool(when))]) for when, results in enumerate(self.results)]
        self.applications = [applications for applications, _ in walked]
        self.inputs = list({id(tensor): tensor for _, imports in walked for tensor in imports}.values())

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        graph, sources = self.node.graph, [self.inputs[index] for index in wanted]
        if graph is not defaults.graph():
            raise _unsupported("a gradient through a cond that is outside the function or loop")
        scope = graph._scope
        choice = graph._add_choice(_visible(self.node.inputs[0]), scope.branch)
        found: list[Gradients] = []
        for when in (False, True):
            seeds = [(y, dy) for y, dy in zip(self.results[when], gradients, strict=True) if dy is not None]
            with scope.setting("branch", (choice, when)):
                found.append(backprop(self.applications[when], seeds, sources))
        reached = {at: a if a is not None else b for at, (a, b) in enumerate(zip(*found, strict=True))}
        models = {at: model for at, model in reached.items() if model is not None}
        # As in TensorFlow, a branch that looks nothing up has a gradient for every row.
        layout = sparse.Layout(
            [
                dx if (dx := found[True][at]) is not None and dx._rows is not None else model
                for at, model in models.items()
            ]
        )
        results = []
        for when in (False, True):
            with scope.setting("branch", (choice, when)):
                of_branch = found[when]
                dxs = [
                    dx if (dx := of_branch[at]) is not None else _zero_gradient(sources[at], model)
                    for at, model in models.items()
                ]
                results.append(layout.flatten(dxs))
        declared = [_declared(sources[at], model) for at, model in models.items()]
        types = native_types(
            declared + [(dtypes.bool_, TensorShape([None]))] * (len(results[0]) - len(declared))
        )
        node = graph._added(
            graph._add_if(choice, results[True], results[False], types, graph._site("cond_grad"))
        )
        return dict(zip([wanted[at] for at in models], layout.unflatten(list(node.outputs)), strict=True))


class _Loop(OpApplication):
    """A `While`. Its gradient runs the body's backward for each iteration of its history, last to first."""

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        function = _native.Function.body_of(self.kind)
        if self.kind.type != "While" or function is None:
            raise _unsupported("a second gradient through while_loop")
        native, *positions = function.parts()
        body = Graph._around(native)
        params, results = ([body._tensor(position) for position in side] for side in positions)
        if any(index < len(results) and params[index].dtype is dtypes.resource for index in wanted):
            raise _unsupported("the gradient of a variable whose handle is a loop variable")
        floats = [index for index, y in enumerate(results) if y.dtype.is_floating]
        fixed = [index for index in wanted if index >= len(results)]

        # The gradients of the loop's variables are carried, and those of what stays the same are summed.
        with body.as_default():
            carried = [
                add_placeholder(body, params[index].dtype, params[index].shape, "dy") for index in floats
            ]
            seeds = zip([results[index] for index in floats], carried, strict=True)
            applications, _ = walk([results[index] for index in floats], [None])
            found = dict(
                zip(
                    floats + fixed,
                    backprop(applications, seeds, [params[index] for index in floats + fixed]),
                    strict=True,
                )
            )
            parts = {index: part for index in fixed if (part := found[index]) is not None}
            sums = [
                add_placeholder(body, *_declared(params[index], part), "sum") for index, part in parts.items()
            ]
            following = [
                dx if (dx := found[index]) is not None else zeros_like(params[index]) for index in floats
            ]
            following += [total + part for total, part in zip(sums, parts.values(), strict=True)]
        order = [*carried, *sums, *params[len(results) :], *params[: len(results)]]
        kind = _native.Function(body, order, following, [], True).repeated(None)

        first = [
            dy if (dy := gradients[index]) is not None else zeros_like(_visible(self.outputs[index]))
            for index in floats
        ]
        first += [_zero_gradient(self.inputs[index], part) for index, part in parts.items()]
        operands = [*first, *map(_visible, [*self.inputs[len(results) :], self.outputs[-1]])]
        last = zip([*floats, *parts], execute(kind, operands, "while_grad").outputs, strict=False)
        return {index: dx for index, dx in last if index in wanted}
