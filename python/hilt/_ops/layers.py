"""Activations, convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hilt._graph.building import TensorLike, alike, apply, apply_all, flag, op
from hilt._graph.dtypes import DTypeLike, as_dtype, int32
from hilt._graph.tensor import Tensor
from hilt.errors import _mistyped

# One number for all spatial axes, one for each, or one for every axis.
PerAxis: TypeAlias = "int | Sequence[int] | None"
# "SAME", "VALID", or a pair for every axis.
Padding: TypeAlias = "str | Sequence[Sequence[int]]"


@op
def relu(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns `max(features, 0)`."""
    return apply("Relu", [features], name)


@op
def leaky_relu(features: TensorLike, alpha: float = 0.2, name: str | None = None) -> Tensor:
    """Returns `features` where it is positive, and `alpha * features` elsewhere."""
    if np.ndim(alpha) or np.asarray(alpha).dtype.kind not in "iuf":
        raise _mistyped(f"alpha must be a number, not {alpha!r}")
    return apply("LeakyRelu", [features], name, alpha=float(np.float32(alpha)))


@op
def gelu(features: TensorLike, approximate: bool = False, name: str | None = None) -> Tensor:
    """Returns `features` times its normal distribution function, or that function's approximation by tanh."""
    return apply("Gelu", [features], name, approximate=flag("approximate", approximate))


@op
def silu(features: TensorLike, beta: TensorLike = 1.0) -> Tensor:
    """Returns `features * sigmoid(beta * features)`."""
    return apply("Silu", alike(features, beta))


@op
def softplus(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns `log(1 + exp(features))`."""
    return apply("Softplus", [features], name)


@op
def softmax(logits: TensorLike, axis: int | None = None, name: str | None = None) -> Tensor:
    """Returns `exp(logits)` scaled to sum to 1 along `axis`, by default the last."""
    return apply("Softmax", [logits], name, axis=axis)


@op
def log_softmax(logits: TensorLike, axis: int | None = None, name: str | None = None) -> Tensor:
    """Returns the logarithm of `softmax`, without its underflow."""
    return apply("LogSoftmax", [logits], name, axis=axis)


@op
def bias_add(
    value: TensorLike, bias: TensorLike, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Returns `value` plus a vector along its channels: the last axis, or for `"NC..."` the second."""
    if data_format and data_format.startswith("N"):
        data_format = (
            "NCHW" if data_format.startswith("NC") else "NHWC" if data_format.endswith("C") else data_format
        )
    return apply("BiasAdd", alike(value, bias), name, data_format=data_format)


def _window(spatial: int, data_format: str | None, padding: Padding, **per_axis: PerAxis) -> dict[str, Any]:
    """The attributes of a sliding window, each with one entry for every axis."""
    data_format = str(data_format or ("NWC" if spatial == 1 else "NHWC"))
    attrs: dict[str, Any] = {"data_format": data_format, "padding": padding}
    if not isinstance(padding, str):
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": [width for pair in padding for width in pair]}
    for name, given in per_axis.items():
        sizes = np.ravel(1 if given is None else given).tolist()
        sizes *= spatial if len(sizes) == 1 else 1
        if len(sizes) == spatial:
            sizes = [1, 1, *sizes] if data_format.startswith("NC") else [1, *sizes, 1]
        attrs[name] = sizes
    return attrs


@op
def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: PerAxis,
    padding: Padding,
    data_format: str = "NWC",
    dilations: PerAxis = None,
    name: str | None = None,
) -> Tensor:
    """Returns the correlation of `input` with `filters` of shape `[width, in, out]`."""
    attrs = _window(1, data_format, padding, strides=stride, dilations=dilations)
    return apply("Conv1D", alike(input, filters), name or "conv1d", **attrs)


@op
def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis,
    padding: Padding,
    data_format: str = "NHWC",
    dilations: PerAxis = None,
    name: str | None = None,
) -> Tensor:
    """Returns the correlation of `input` with `filters` of shape `[height, width, in, out]`.

    An input with a multiple of `in` channels is convolved in that many groups.
    """
    attrs = _window(2, data_format, padding, strides=strides, dilations=dilations)
    return apply("Conv2D", alike(input, filters), name, **attrs)


@op
def max_pool2d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis,
    padding: Padding,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the largest element of each window of `ksize`."""
    return apply("MaxPool", [input], name, **_window(2, data_format, padding, ksize=ksize, strides=strides))


@op
def avg_pool2d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis,
    padding: Padding,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the mean of each window of `ksize`. Padding does not count."""
    return apply("AvgPool", [input], name, **_window(2, data_format, padding, ksize=ksize, strides=strides))


class TopK(NamedTuple):
    """The largest elements and their positions."""

    values: Tensor
    indices: Tensor


@op
def top_k(
    input: TensorLike,
    k: TensorLike = 1,
    sorted: bool = True,
    index_type: DTypeLike = int32,
    name: str | None = None,
) -> TopK:
    """Returns the `k` largest along the last axis. They are always sorted, and ties keep their order."""
    return TopK(*apply_all("TopKV2", [input, k], name, index_type=as_dtype(index_type)).outputs)
