"""The backward pass over a list of applied ops, which eager code, graphs and functions share."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from hilt._gradients import sparse
from hilt._graph import dtypes, nests
from hilt._graph.building import apply, convert_to_tensor
from hilt._graph.tensor import Tensor
from hilt._ops.creation import ones_like, zeros_like
from hilt.errors import _invalid

Gradients: TypeAlias = "list[Tensor | None]"


def is_differentiable(tensor: Tensor) -> bool:
    """A variable's handle takes the gradient of its value."""
    return tensor.dtype.is_floating or tensor.dtype is dtypes.resource


class Application:
    """An op, a choice, a loop or a function that was applied to `inputs`."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def backward(self, gradients: Gradients, wanted: list[int]) -> dict[int, Tensor]:
        """Returns the gradients of the `wanted` inputs that those of the outputs reach."""
        raise NotImplementedError

    def produced(self) -> list[Hashable | None]:
        """The key of each output that can have a gradient. An eager handle is its variable, and not new."""
        return [
            y._key if is_differentiable(y) and not getattr(y, "_resource", None) else None
            for y in self.outputs
        ]


def backprop(
    applications: Iterable[Application],
    seeds: Iterable[tuple[Tensor, Tensor]],
    sources: Sequence[Tensor],
    stops: Collection[Hashable] = (),
) -> Gradients:
    """Returns the gradient of each source, given those of some results. None flows back through `stops`."""
    kept = {source._key for source in sources if is_differentiable(source)}
    reached, path = set(kept), []
    for application in applications:
        if wanted := [index for index, x in enumerate(application.inputs) if x._key in reached]:
            keys = [None if key in stops else key for key in application.produced()]
            reached.update(key for key in keys if key is not None)
            path.append((application, wanted, keys))

    sums: dict[Hashable, Tensor] = {}

    def add(key: Hashable, part: Tensor) -> None:
        sums[key] = sparse.total(sums[key], part) if key in sums else part

    for y, dy in seeds:
        if y._key in reached:
            add(y._key, dy)
    for application, wanted, keys in reversed(path):
        gradients = [sums.get(key) if key in kept else sums.pop(key, None) for key in keys]
        if any(gradient is not None for gradient in gradients):
            for index, part in application.backward(gradients, wanted).items():
                add(application.inputs[index]._key, part)
    return [sums.get(source._key) for source in sources]


def seeds_for(targets: Sequence[Tensor], given: Any) -> list[tuple[Tensor, Tensor]]:
    """Pairs each float target with the gradient that the user has `given` for it, by default ones."""
    if given is None:
        given = [None] * len(targets)
    if len(given) != len(targets):
        raise _invalid(f"expected {len(targets)} gradients, one for each target, but got {len(given)}")
    return [
        (y, ones_like(y) if dy is None else apply("CheckShape", [convert_to_tensor(dy, y.dtype), y]))
        for y, dy in zip(targets, given, strict=True)
        if y.dtype.is_floating
    ]


def with_unconnected(found: Gradients, sources: Any, mode: str) -> Gradients:
    """Returns `found`, in which a source that nothing reaches has `None` or, if `mode` is `"zero"`, zeros."""
    if mode not in ("none", "zero"):
        raise _invalid(f"unconnected_gradients must be 'none' or 'zero', not {mode!r}")
    pairs = zip(found, nests.leaves(sources), strict=True)
    return [zeros_like(source) if dx is None and mode == "zero" else dx for dx, source in pairs]
