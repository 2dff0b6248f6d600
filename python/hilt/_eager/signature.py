"""The arguments of a traced function: which are tensors, and what makes two calls alike."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hilt import _native
from hilt._eager.tensor import EagerTensor
from hilt._gradients import sparse
from hilt._graph.building import Typed, convert_to_tensor
from hilt._graph.shapes import TensorShape, TensorSpec
from hilt._graph.tensor import Operand, Tensor
from hilt.errors import _mistyped

_TENSORS = Tensor, np.ndarray, np.generic, _native.TensorHandle
_NESTS = list, tuple, dict


def _is_foreign_array(value: Any) -> bool:
    kind = type(value)
    return (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")) and not isinstance(value, Operand)


def _spelling(value: Any) -> Hashable:
    """Tells apart records and sets that are equal, as they are even if one holds 1 and the other 1.0."""
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple | frozenset):
        return (tuple if isinstance(value, tuple) else frozenset)(map(_spelling, value))
    return id(value) if isinstance(value, Operand) else repr(value)


class Arguments:
    """One call's arguments. The first `receivers` are a method's, and have no spec."""

    def __init__(
        self,
        parameters: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        specs: Sequence[Any] | None,
        receivers: int,
    ) -> None:
        if kwargs or len(args) != len(parameters.parameters):
            bound = parameters.bind(*args, **kwargs)
            if specs is None:
                bound.apply_defaults()
            for name, parameter in list(parameters.parameters.items())[: receivers + len(specs or [])]:
                if parameter.default is not parameter.empty:
                    bound.arguments.setdefault(name, parameter.default)
            args, kwargs = bound.args, bound.kwargs
        self.tensors: list[Tensor] = []
        self._declared: list[TensorShape] = []
        # Those that the key knows by their identity.
        self.objects: list[Any] = []
        self._arrays: set[int] = set()
        if specs is not None:
            args = (*args[:receivers], *self._conform(list(specs), list(args[receivers:])))
        self._given = args, kwargs
        receiver_keys = (
            [self._describe_receiver(receiver) for receiver in args[:receivers]] if receivers else ()
        )
        self.key = *receiver_keys, self._describe((args[receivers:], kwargs))

    @property
    def types(self) -> list[Typed]:
        """What the trace may assume of each tensor."""
        return [(tensor.dtype, self._shape(index)) for index, tensor in enumerate(self.tensors)]

    def _shape(self, index: int) -> TensorShape:
        return self._declared[index] if index < len(self._declared) else self.tensors[index].shape

    def _conform(self, spec: Any, value: Any) -> Any:
        if isinstance(spec, TensorSpec):
            tensor = convert_to_tensor(value, spec.dtype)
            if not spec.is_compatible_with(tensor):
                raise _mistyped(f"expected {spec!r}, but got a tensor of shape {tensor.shape}")
            self._declared.append(spec.shape)
            return tensor
        if isinstance(spec, dict) and isinstance(value, dict) and spec.keys() == value.keys():
            return {key: self._conform(spec[key], value[key]) for key in spec}
        if isinstance(spec, list | tuple) and isinstance(value, list | tuple) and len(spec) == len(value):
            return getattr(value, "_make", type(value))(
                [self._conform(*pair) for pair in zip(spec, value, strict=True)]
            )
        raise _mistyped(f"the arguments do not match the input signature's {spec!r}")

    def _describe_receiver(self, value: Any) -> Hashable:
        """Two objects that are equal now still have their own variables."""
        is_object = type(value).__weakrefoffset__ and not isinstance(value, _NESTS + _TENSORS)
        return self._identify(value) if is_object else self._describe(value)

    def _identify(self, value: Any) -> Hashable:
        self.objects.append(value)
        return object, id(value)

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, _TENSORS):
            tensor = value if isinstance(value, Tensor) else convert_to_tensor(value)
            self.tensors.append(tensor)
            if type(tensor) is EagerTensor and not self._declared:
                key: Hashable = tensor._code, tensor._sizes
            else:
                key = tensor.dtype.as_datatype_enum, self._shape(len(self.tensors) - 1)._dims
            # What a spec declares is dense.
            return key if tensor._rows is None or self._declared else (key, self._describe(tensor._rows))
        if isinstance(value, list | tuple):
            return type(value), tuple([self._describe(item) for item in value])
        if isinstance(value, dict):
            return type(value), tuple([(key, self._describe(item)) for key, item in value.items()])
        if isinstance(value, float):
            return value.hex(), float  # 0.0 and -0.0 differ, and NaN is itself.
        if _is_foreign_array(value):
            self._arrays.add(id(value))
            return self._describe(convert_to_tensor(value))
        if not isinstance(value, Hashable):
            raise TypeError(f"a traced function cannot take a {type(value).__name__}: it has no hash")
        hashes: Any = type(value).__hash__
        if hashes is object.__hash__ and type(value).__weakrefoffset__:
            return self._identify(value)
        is_compound = isinstance(value, frozenset) or dataclasses.is_dataclass(value)
        return type(value), value, _spelling(value) if is_compound else None

    def call(self, function: Callable[..., Any], params: Iterable[Tensor]) -> Any:
        """Calls `function` with `params` in the place of the tensors."""
        args, kwargs = self._substitute(self._given, iter(params))
        return function(*args, **kwargs)

    def _substitute(self, value: Any, params: Iterator[Tensor]) -> Any:
        if isinstance(value, _TENSORS) or id(value) in self._arrays:
            is_sparse = isinstance(value, Tensor) and value._rows is not None and not self._declared
            return sparse.with_rows(next(params), next(params) if is_sparse else None)
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))([self._substitute(item, params) for item in value])
        if isinstance(value, dict):
            value = copy.copy(value)
            value.update({key: self._substitute(item, params) for key, item in value.items()})
        return value
