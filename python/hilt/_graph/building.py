"""Adding nodes: which graph they go to, and how Python values become their operands."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from hilt._graph import defaults, dtypes
from hilt._graph.dtypes import DType, DTypeLike, as_dtype
from hilt._graph.graph import Operation
from hilt._graph.shapes import ShapeLike, TensorShape
from hilt._graph.tensor import Tensor
from hilt._graph.values import to_array
from hilt.errors import _invalid, _mistyped, _unsupported

P = ParamSpec("P")
R = TypeVar("R")
# A tensor, or what `convert_to_tensor` takes.
TensorLike: TypeAlias = Any


def _first_node(values: Iterable[Any], depth: int = 0) -> Tensor | Operation | None:
    for value in values:
        if isinstance(value, Tensor | Operation):
            return value
        if (
            isinstance(value, list | tuple)
            and depth < 64
            and (found := _first_node(value, depth + 1)) is not None
        ):
            return found
    return None


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `function` build in its operands' graph, whichever graph is the default."""

    @functools.wraps(function)
    def in_graph(*args: P.args, **kwargs: P.kwargs) -> R:
        operand = _first_node([*args, *kwargs.values()])
        with (defaults.graph() if operand is None else operand.graph).as_default():
            return function(*args, **kwargs)

    return in_graph


def add_node(
    op_type: str,
    inputs: Sequence[TensorLike],
    name: str | None = None,
    declared: tuple[DType, TensorShape] | None = None,
    **attrs: Any,
) -> Operation:
    """Adds a node to the default graph. An attribute of `None` is left out."""
    graph = defaults.graph()
    tensors = [convert_to_tensor(value) for value in inputs]
    given = {key: value for key, value in attrs.items() if value is not None}
    fact = declared and (declared[0].as_datatype_enum, declared[1]._native())
    try:
        return graph._operation(graph._add_op(op_type, tensors, given, fact, graph._site(name or op_type)))
    except OverflowError:
        raise _invalid(f"{op_type}: an argument does not fit 64 bits") from None


def apply(op_type: str, inputs: Sequence[TensorLike], name: str | None = None, **attrs: Any) -> Tensor:
    """Adds a node, and returns its first output."""
    return add_node(op_type, inputs, name, **attrs)._outputs[0]


def alike(*values: TensorLike) -> list[Tensor]:
    """Converts `values` to the dtype of the first tensor among them. A tensor is never converted."""
    tensor = _first_node(values)
    if not isinstance(tensor, Tensor) and values:
        tensor = convert_to_tensor(values[0])
        values = tensor, *values[1:]
    dtype = tensor.dtype if isinstance(tensor, Tensor) else None
    return [value if isinstance(value, Tensor) else convert_to_tensor(value, dtype) for value in values]


def indices(value: TensorLike) -> Tensor:
    """Converts sizes, axes or indices, among which an empty list is of integers too."""
    empty = isinstance(value, list | tuple | range) and _first_node(value) is None and np.size(value) == 0
    return convert_to_tensor(value, dtypes.int32 if empty else None)


def refuse(**arguments: Any) -> None:
    """Raises for any of these arguments of TensorFlow's that was given."""
    for name, value in arguments.items():
        if value is not None and value is not False and value != "":
            raise _unsupported(f"{name}={value!r}")


def constant(
    value: Any, dtype: DTypeLike | None = None, shape: ShapeLike = None, name: str = "Const"
) -> Tensor:
    """Returns a tensor that holds a copy of `value`. With `shape`, a single value is repeated to fill it."""
    array, actual = to_array(value, None if dtype is None else as_dtype(dtype))
    if shape is not None:
        sizes = [size or 0 for size in TensorShape(shape)]
        if not TensorShape(shape).is_fully_defined() or array.size not in (
            1,
            TensorShape(shape).num_elements(),
        ):
            raise _mistyped(f"{array.size} values cannot fill the shape {TensorShape(shape)}")
        array = np.broadcast_to(array.reshape(()), sizes).copy() if array.size == 1 else array.reshape(sizes)
    return apply("Const", [], name or "Const", value=(array, actual.as_datatype_enum))


def convert_to_tensor(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    dtype_hint: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns `value` as a tensor of `dtype`, or of `dtype_hint` if it can be one. Lists may hold tensors."""
    if isinstance(value, Tensor):
        if dtype is not None and value.dtype != as_dtype(dtype):
            raise _mistyped(f"expected {as_dtype(dtype).name}, but got {value!r}")
        return value
    if isinstance(inner := _first_node([value]), Tensor):
        with inner.graph.as_default():
            return apply(
                "Pack", [convert_to_tensor(item, dtype or inner.dtype) for item in value], name or "packed"
            )
    if dtype is None and dtype_hint is not None:
        with contextlib.suppress(TypeError):
            if as_dtype(dtype_hint).is_floating or not to_array(value, None)[1].is_floating:
                return constant(value, dtype_hint, name=name or "Const")
    return constant(value, dtype, name=name or "Const")
