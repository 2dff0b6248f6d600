"""Variables under their old names, and the lists of them that a graph keeps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import hilt
from hilt._graph import defaults
from hilt._graph.building import TensorLike, graph_for
from hilt._graph.dtypes import DTypeLike
from hilt._graph.shapes import ShapeLike
from hilt._graph.tensor import GraphTensor
from hilt.compat.v1._session import get_default_graph
from hilt.errors import _mistyped

ResourceVariable = hilt.Variable


class Variable(hilt.Variable):
    """A `hilt.Variable` that in a graph is a reference variable, unless `use_resource`.

    Its name is then that of its value, and a handle taken directly of its `read_value()` reads the variable
    whenever it is used.
    """

    def __init__(
        self,
        initial_value: TensorLike,
        trainable: bool | None = None,
        *,
        validate_shape: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        use_resource: bool | None = None,
        shape: ShapeLike = None,
        shared_name: str | None = None,
    ) -> None:
        graph = graph_for([initial_value])
        self._is_reference = not use_resource and graph is not None and not graph._in_function
        super().__init__(
            initial_value,
            trainable,
            validate_shape,
            name=name,
            dtype=dtype,
            shape=shape,
            shared_name=shared_name,
        )


@contextlib.contextmanager
def container(container_name: str) -> Iterator[str]:
    """Returns a context whose new variables and queues share names only with those of the same container."""
    with defaults.lifted():
        graph = defaults.graph()
    with (
        graph._scope.setting("container", container_name)
        if graph
        else defaults.setting("container", container_name)
    ):
        yield container_name


def _update(method: str, ref: hilt.Variable | hilt.Tensor, *arguments: Any) -> Any:
    """Updates a variable, or after `ref` has run, the one whose value or update that is."""
    if isinstance(ref, hilt.Variable):
        return getattr(ref, method)(*arguments)
    if isinstance(ref, GraphTensor) and ref.op.inputs:
        for variable in ref.graph._variables:
            if variable._is_reference and variable._handle is ref.op.inputs[0]:
                # The variable's own tensor is a read, which fails until it has a value.
                with ref.graph.control_dependencies([] if ref is variable._element else [ref]):
                    return getattr(variable, method)(*arguments)
    raise _mistyped(f"expected a variable, but got {ref!r}")


def assign(
    ref: hilt.Variable | hilt.Tensor,
    value: TensorLike,
    validate_shape: bool | None = None,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Any:
    """As `ref.assign`. Whatever `validate_shape` is, the value must suit the variable's own shape."""
    return _update("assign", ref, value, use_locking, name)


def assign_add(
    ref: hilt.Variable | hilt.Tensor,
    value: TensorLike,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Any:
    """As `ref.assign_add`."""
    return _update("assign_add", ref, value, use_locking, name)


def assign_sub(
    ref: hilt.Variable | hilt.Tensor,
    value: TensorLike,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Any:
    """As `ref.assign_sub`."""
    return _update("assign_sub", ref, value, use_locking, name)


def global_variables(scope: str | None = None) -> list[hilt.Variable]:
    """Returns the default graph's variables, or those whose names start with the pattern `scope`."""
    return get_default_graph().get_collection("variables", scope)


def trainable_variables(scope: str | None = None) -> list[hilt.Variable]:
    """Returns those of `global_variables` that are trainable."""
    return get_default_graph().get_collection("trainable_variables", scope)


def local_variables(scope: str | None = None) -> list[hilt.Variable]:
    """Returns the imported variables that no checkpoint has, such as a stream's state."""
    return get_default_graph().get_collection("local_variables", scope)


def variables_initializer(var_list: Iterable[hilt.Variable], name: str = "init") -> Any:
    """Returns an op that initialises these variables, in order."""
    return hilt.group([variable.initializer for variable in var_list], name=name)


def global_variables_initializer() -> Any:
    """Returns an op that initialises the variables that the default graph has now."""
    with get_default_graph().as_default():
        return variables_initializer(global_variables())


def local_variables_initializer() -> Any:
    """Returns an op that initialises the `local_variables`."""
    with get_default_graph().as_default():
        return variables_initializer(local_variables())
