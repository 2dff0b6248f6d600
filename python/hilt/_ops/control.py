"""Ops that decide what runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from hilt._graph import defaults
from hilt._graph.building import TensorLike, add_node, apply, convert_to_tensor, op
from hilt._graph.graph import Operation
from hilt._graph.tensor import Tensor
from hilt.errors import _mistyped


@op
def identity(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns `input` under a new name."""
    return apply("Identity", [input], name)


@op
def stop_gradient(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns `input`, marked as a constant for differentiation."""
    return apply("StopGradient", [input], name)


def no_op(name: str | None = None) -> Operation:
    """Returns an op that does nothing but wait for its control inputs."""
    return add_node("NoOp", [], name)


def _leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    if isinstance(nest, list | tuple):
        for item in nest:
            yield from _leaves(item)
    elif nest is not None:
        yield nest


def _rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        values = {key: _rebuild(nest[key], leaves) for key in sorted(nest)}
        return {key: values[key] for key in nest}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_rebuild(item, leaves) for item in nest])
    return None if nest is None else next(leaves)


def group(*inputs: Any, name: str | None = None) -> Operation:
    """Returns an op that runs all `inputs`: ops and tensors, which may be in lists and dicts."""
    controls = list(_leaves(inputs))
    graph = (
        controls[0].graph if controls and isinstance(controls[0], Operation | Tensor) else defaults.graph()
    )
    with graph.as_default(), graph.control_dependencies(controls):
        return no_op(name or "group_deps")


def _as_result(leaf: Any) -> Tensor:
    if not isinstance(leaf, Operation):
        return convert_to_tensor(leaf)
    with leaf.graph.control_dependencies([leaf]):
        return convert_to_tensor(True)


@op
def cond(
    pred: TensorLike, true_fn: Callable[[], Any], false_fn: Callable[[], Any], name: str | None = None
) -> Any:
    """Returns what `true_fn` gives if `pred` holds, and what `false_fn` gives otherwise.

    Both are called now, to build their ops, and must give the same nesting of the same dtypes. Only the ops
    of the branch that is taken run.
    """
    if isinstance(pred, bool):
        raise _mistyped("pred must not be a Python bool; `==` on tensors gives one, so use hilt.equal")
    graph = defaults.graph()
    with graph.name_scope(name or "cond") as scope:
        choice = graph._add_choice(convert_to_tensor(pred), graph._scope.branch)
        nests, results = [], []
        for when, function in [(True, true_fn), (False, false_fn)]:
            with graph._scope.setting("branch", (choice, when)):
                nests.append(function())
                results.append([_as_result(leaf) for leaf in _leaves(nests[-1])])
        outlines = [
            _rebuild(nest, iter(["tensor"] * len(own))) for nest, own in zip(nests, results, strict=True)
        ]
        if outlines[0] != outlines[1]:
            raise _mistyped(
                f"the branches must give the same nesting, but give {outlines[0]} and {outlines[1]}"
            )
        node = graph._operation(graph._add_if(choice, results[0], results[1], graph._site(scope)))
    return _rebuild(nests[0], iter(node.outputs))
