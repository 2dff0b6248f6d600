"""Ops that draw new values in each run."""

from __future__ import annotations

import operator

from hilt._graph import defaults
from hilt._graph.building import TensorLike, apply, convert_to_tensor, indices, op
from hilt._graph.dtypes import DTypeLike, as_dtype, float32, float64
from hilt._graph.tensor import Tensor
from hilt._ops import arrays
from hilt.errors import _invalid


def set_seed(seed: int | None) -> None:
    """Makes the default graph's later random ops draw the same sequence in every session."""
    defaults.graph().seed = None if seed is None else operator.index(seed)


def _combined(seed: int | None) -> int | None:
    """One 63-bit seed from the graph's and the op's. An op without one takes its place in the graph."""
    graph = defaults.graph()
    if seed is None and graph.seed is None:
        return None
    own = graph._node_count() if seed is None else operator.index(seed)
    return (own + (0 if graph.seed is None else graph.seed + 1) * 0x9E3779B97F4A7C15) % 2**63


@op
def normal(
    shape: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns normally distributed floats. With a seed, every session draws the same sequence."""
    inputs = [indices(shape), convert_to_tensor(mean, dtype), convert_to_tensor(stddev, dtype)]
    return apply("RandomNormal", inputs, name or "random_normal", seed=_combined(seed))


@op
def uniform(
    shape: TensorLike,
    minval: TensorLike = 0,
    maxval: TensorLike = None,
    dtype: DTypeLike = float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns numbers spread evenly from `minval` up to `maxval`, which for floats is 1 by default."""
    if maxval is None and not as_dtype(dtype).is_floating:
        raise _invalid("integers need a maxval")
    limits = [convert_to_tensor(limit, dtype) for limit in (minval, 1 if maxval is None else maxval)]
    return apply("RandomUniform", [indices(shape), *limits], name or "random_uniform", seed=_combined(seed))


@op
def dropout(
    x: TensorLike,
    rate: TensorLike,
    noise_shape: TensorLike = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns `x` with a share `rate` of its elements zeroed, and the others divided by `1 - rate`.

    The choices are made over `noise_shape`, and broadcast; a size of `None` there is that of `x`.
    """
    inputs = [x, rate if isinstance(rate, Tensor) else convert_to_tensor(rate, float64)]
    if isinstance(noise_shape, list | tuple):
        own = enumerate(noise_shape, -len(noise_shape))
        noise_shape = [arrays.shape(x)[axis] if size is None else size for axis, size in own]
    inputs += [] if noise_shape is None else [indices(noise_shape)]
    return apply("Dropout", inputs, name or "dropout", seed=_combined(seed))
