"""Python's operators. Importing this gives them to tensors, variables and handles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from hilt import _native
from hilt._graph import defaults
from hilt._graph.tensor import Operand, Tensor
from hilt._ops import arrays, elementwise, indexing, reductions

Operator = Callable[[Any, Any], Tensor]


def _operators(op: Callable[..., Tensor], name: str) -> tuple[Operator, Operator]:
    """An operator and its reflection."""
    return lambda x, y: op(x, y, name=name), lambda x, y: op(y, x, name=name)


def _bit_operators(kind: str) -> tuple[Operator, Operator]:
    combine = elementwise.combine_bits
    return lambda x, y: combine(kind, x, y), lambda x, y: combine(kind, y, x)


class Operators:
    """The methods that `Operand` is given below. To a type checker, this is its base class."""

    __slots__ = ()

    __add__, __radd__ = _operators(elementwise.add, "add")
    __sub__, __rsub__ = _operators(elementwise.subtract, "sub")
    __mul__, __rmul__ = _operators(elementwise.multiply, "mul")
    __truediv__, __rtruediv__ = _operators(elementwise.divide, "truediv")
    __floordiv__, __rfloordiv__ = _operators(elementwise.floordiv, "floordiv")
    __mod__, __rmod__ = _operators(elementwise.floormod, "mod")
    __pow__, __rpow__ = _operators(elementwise.pow, "pow")
    __matmul__, __rmatmul__ = _operators(reductions.matmul, "matmul")
    __and__, __rand__ = _bit_operators("And")
    __or__, __ror__ = _bit_operators("Or")
    __xor__, __rxor__ = _bit_operators("Xor")
    __lt__ = _operators(elementwise.less, "Less")[0]
    __le__ = _operators(elementwise.less_equal, "LessEqual")[0]
    __gt__ = _operators(elementwise.greater, "Greater")[0]
    __ge__ = _operators(elementwise.greater_equal, "GreaterEqual")[0]

    def __eq__(self: Any, other: object) -> Any:
        return self is other if other is None or self._is_feed_key() else elementwise.equal(self, other)

    def __ne__(self: Any, other: object) -> Any:
        return (
            self is not other if other is None or self._is_feed_key() else elementwise.not_equal(self, other)
        )

    def __neg__(self) -> Tensor:
        return elementwise.negative(self)

    def __abs__(self) -> Tensor:
        return elementwise.abs(self)

    def __invert__(self: Any) -> Tensor:
        return elementwise.invert(self)

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.subscript(self, index)

    def __iter__(self: Any) -> Iterator[Tensor]:
        if not self.shape.rank or self.shape[0] is None:
            raise TypeError(f"cannot iterate over {self!r}: the size of its first axis is not known")
        return iter(arrays.unstack(self))


# Defining `__eq__` sets `__hash__` to `None`, and that is passed on too.
for _method, _function in vars(Operators).items():
    if callable(_function) or _method == "__hash__":
        setattr(Operand, _method, _function)


def _in_context(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operator(*operands) if defaults.context() else NotImplemented


# A handle is an operand in its session's context. Elsewhere numpy may still take it as an array.
for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]:
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_native.TensorHandle, _method, _in_context(getattr(Operand, _method)))
