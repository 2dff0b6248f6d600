"""Ops that combine many elements: reductions, running sums and matrix products."""

from __future__ import annotations

from typing import Protocol

from hilt._graph.building import TensorLike, alike, apply, flag, indices, op
from hilt._graph.dtypes import DTypeLike, as_dtype, int64
from hilt._graph.tensor import Tensor


class Reduction(Protocol):
    def __call__(
        self,
        input_tensor: TensorLike,
        axis: TensorLike = None,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Tensor: ...


def _reduction(op_type: str, result: str) -> Reduction:
    def function(
        input_tensor: TensorLike, axis: TensorLike = None, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        axes = [] if axis is None else [indices(axis)]
        return apply(op_type, [input_tensor, *axes], name, keep_dims=flag("keepdims", keepdims))

    function.__name__ = function.__qualname__ = f"reduce_{op_type.lower()}"
    function.__doc__ = (
        f"Returns {result} over `axis`: one, several or by default all. `keepdims` leaves them as size 1."
    )
    return op(function)


reduce_sum = _reduction("Sum", "the sum")
reduce_mean = _reduction("Mean", "the mean")
reduce_max = _reduction("Max", "the largest element")
reduce_min = _reduction("Min", "the smallest element")
reduce_prod = _reduction("Prod", "the product")
reduce_all = _reduction("All", "whether all elements are true")
reduce_any = _reduction("Any", "whether any element is true")


@op
def argmax(
    input: TensorLike, axis: TensorLike = None, output_type: DTypeLike = int64, name: str | None = None
) -> Tensor:
    """Returns the first position of the largest element, or of NaN, along `axis`, by default the first."""
    return apply("ArgMax", [input, 0 if axis is None else axis], name, output_type=as_dtype(output_type))


@op
def argmin(
    input: TensorLike, axis: TensorLike = None, output_type: DTypeLike = int64, name: str | None = None
) -> Tensor:
    """Returns the first position of the smallest element, or of NaN, along `axis`, by default the first."""
    return apply("ArgMin", [input, 0 if axis is None else axis], name, output_type=as_dtype(output_type))


@op
def cumsum(
    x: TensorLike,
    axis: TensorLike = 0,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Returns the running sums along `axis`. With `exclusive`, each leaves its own element out."""
    return apply(
        "Cumsum", [x, axis], name, exclusive=flag("exclusive", exclusive), reverse=flag("reverse", reverse)
    )


@op
def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """Returns the matrix product over the last two axes. The axes before them broadcast."""
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("an operand cannot be both transposed and adjoint")
    flags = {
        "transpose_a": flag("transpose_a", transpose_a or adjoint_a),
        "transpose_b": flag("transpose_b", transpose_b or adjoint_b),
    }
    return apply("MatMul", alike(a, b), name, **flags)


@op
def einsum(equation: str, *inputs: TensorLike, name: str | None = None) -> Tensor:
    """Returns the sum of products that `equation` describes, such as `"bij,bjk->bik"`, from left to right."""
    return apply("Einsum", alike(*inputs), name or "einsum", equation=equation)
