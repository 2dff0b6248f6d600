"""Ops whose arguments had other names or another order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import hilt
from hilt import Tensor
from hilt._graph import nests
from hilt._graph.building import TensorLike, alike, apply, graph_for, op, refuse
from hilt._graph.dtypes import DTypeLike
from hilt._graph.shapes import ShapeLike
from hilt.compat.v1._session import get_default_graph
from hilt.compat.v1._spelling import either

Name = str | None


def placeholder(dtype: DTypeLike, shape: ShapeLike = None, name: Name = None) -> Tensor:
    """As `hilt.placeholder`; outside any graph's block, in the global graph."""
    with get_default_graph().as_default():
        return hilt.placeholder(dtype, shape, name)


def name_scope(
    name: Name, default_name: Name = None, values: Sequence[Any] | None = None
) -> AbstractContextManager[str]:
    """As `hilt.name_scope`, in the graph of `values`."""
    return (graph_for(values or []) or get_default_graph()).name_scope(default_name if name is None else name)


def colocate_with(op: Any, ignore_existing: bool = False) -> AbstractContextManager[Any]:
    """Returns a context whose ops run on the device of an op, a tensor or a variable."""
    return hilt.device(None if op is None else op.device or None)


def convert_to_tensor(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    name: Name = None,
    preferred_dtype: DTypeLike | None = None,
    dtype_hint: DTypeLike | None = None,
) -> Tensor:
    """As `hilt.convert_to_tensor`."""
    return hilt.convert_to_tensor(
        value, dtype, either("dtype_hint", dtype_hint, "preferred_dtype", preferred_dtype), name
    )


def cond(
    pred: TensorLike,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    strict: bool = False,
    name: Name = None,
    fn1: Callable[[], Any] | None = None,
    fn2: Callable[[], Any] | None = None,
) -> Any:
    """As `hilt.cond`; unless `strict`, a list of one result is unpacked."""

    def unpacking(function: Callable[[], Any]) -> Callable[[], Any]:
        def branch() -> Any:
            result = function()
            return result[0] if not strict and type(result) in (list, tuple) and len(result) == 1 else result

        return branch

    branches = either("true_fn", true_fn, "fn1", fn1), either("false_fn", false_fn, "fn2", fn2)
    return hilt.cond(pred, unpacking(branches[0]), unpacking(branches[1]), name)


def while_loop(
    cond: Callable[..., TensorLike],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: Name = None,
    maximum_iterations: TensorLike = None,
    return_same_structure: bool = False,
) -> Any:
    """As `hilt.while_loop`; unless `return_same_structure`, a list that has one tensor is unpacked."""
    options = shape_invariants, parallel_iterations, back_prop, swap_memory, maximum_iterations, name
    results = hilt.while_loop(cond, body, loop_vars, *options)
    return (
        results[0]
        if len(results) == len(nests.leaves(results)) == 1 and not return_same_structure
        else results
    )


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: bool = False,
    aggregation_method: None = None,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
) -> list[Tensor | None]:
    """As `hilt.gradients`."""
    refuse(colocate_gradients_with_ops=colocate_gradients_with_ops)
    options = gate_gradients, aggregation_method, stop_gradients, unconnected_gradients
    return hilt.gradients(ys, xs, grad_ys, name, *options)


@op
def div(x: TensorLike, y: TensorLike, name: Name = None) -> Tensor:
    """Returns `x / y`; that of integers is rounded down."""
    x, y = alike(x, y)
    return (hilt.floordiv if x.dtype.is_integer else hilt.divide)(x, y, name or "div")


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        input_tensor: TensorLike,
        axis: TensorLike = None,
        keepdims: bool | None = None,
        name: Name = None,
        reduction_indices: TensorLike = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        axis = either("axis", axis, "reduction_indices", reduction_indices)
        return reduce(input_tensor, axis, either("keepdims", keepdims, "keep_dims", keep_dims, False), name)

    function.__name__ = function.__qualname__ = reduce.__name__
    function.__doc__ = f"As `hilt.{reduce.__name__}`, with the old names of its arguments too."
    return function


reduce_sum = _reduction(hilt.reduce_sum)
reduce_mean = _reduction(hilt.reduce_mean)
reduce_max = _reduction(hilt.reduce_max)
reduce_min = _reduction(hilt.reduce_min)
reduce_prod = _reduction(hilt.reduce_prod)
reduce_all = _reduction(hilt.reduce_all)
reduce_any = _reduction(hilt.reduce_any)


def argmax(
    input: TensorLike,
    axis: TensorLike = None,
    name: Name = None,
    dimension: TensorLike = None,
    output_type: DTypeLike = hilt.int64,
) -> Tensor:
    """As `hilt.argmax`."""
    return hilt.argmax(input, either("axis", axis, "dimension", dimension), output_type, name)


def argmin(
    input: TensorLike,
    axis: TensorLike = None,
    name: Name = None,
    dimension: TensorLike = None,
    output_type: DTypeLike = hilt.int64,
) -> Tensor:
    """As `hilt.argmin`."""
    return hilt.argmin(input, either("axis", axis, "dimension", dimension), output_type, name)


def shape(input: TensorLike, name: Name = None, out_type: DTypeLike | None = None) -> Tensor:
    """As `hilt.shape`."""
    return hilt.shape(input, out_type, name)


def size(input: TensorLike, name: Name = None, out_type: DTypeLike | None = None) -> Tensor:
    """As `hilt.size`."""
    return hilt.size(input, out_type, name)


def zeros_like(
    tensor: TensorLike, dtype: DTypeLike | None = None, name: Name = None, optimize: bool = True
) -> Tensor:
    """As `hilt.zeros_like`. The result is the same with or without `optimize`."""
    return hilt.zeros_like(tensor, dtype, name)


def ones_like(
    tensor: TensorLike, dtype: DTypeLike | None = None, name: Name = None, optimize: bool = True
) -> Tensor:
    """As `hilt.ones_like`. The result is the same with or without `optimize`."""
    return hilt.ones_like(tensor, dtype, name)


def transpose(
    a: TensorLike, perm: TensorLike = None, name: str = "transpose", conjugate: bool = False
) -> Tensor:
    """As `hilt.transpose`."""
    return hilt.transpose(a, perm, conjugate, name)


def expand_dims(
    input: TensorLike, axis: TensorLike = None, name: Name = None, dim: TensorLike = None
) -> Tensor:
    """As `hilt.expand_dims`."""
    if (axis := either("axis", axis, "dim", dim)) is None:
        raise ValueError("axis must be given")
    return hilt.expand_dims(input, axis, name)


def squeeze(input: TensorLike, axis: Any = None, name: Name = None, squeeze_dims: Any = None) -> Tensor:
    """As `hilt.squeeze`."""
    return hilt.squeeze(input, either("axis", axis, "squeeze_dims", squeeze_dims), name)


def pad(
    tensor: TensorLike,
    paddings: TensorLike,
    mode: str = "CONSTANT",
    name: Name = None,
    constant_values: TensorLike = 0,
) -> Tensor:
    """As `hilt.pad`."""
    return hilt.pad(tensor, paddings, mode, constant_values, name)


def gather(
    params: TensorLike,
    indices: TensorLike,
    validate_indices: bool | None = None,
    name: Name = None,
    axis: TensorLike = None,
    batch_dims: int = 0,
) -> Tensor:
    """As `hilt.gather`."""
    return hilt.gather(params, indices, validate_indices, axis, batch_dims, name)


def gather_nd(params: TensorLike, indices: TensorLike, name: Name = None, batch_dims: int = 0) -> Tensor:
    """As `hilt.gather_nd`."""
    return hilt.gather_nd(params, indices, batch_dims, name)


@op
def where(condition: TensorLike, x: TensorLike = None, y: TensorLike = None, name: Name = None) -> Tensor:
    """As `hilt.where`, but `x` and `y` have one shape, and a vector `condition` picks rows."""
    if x is None or y is None:
        return hilt.where(condition, x, y, name)
    return apply("Select", [condition, *alike(x, y)], name)
