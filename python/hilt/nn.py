"""Activations and layers."""

from hilt._ops.elementwise import sigmoid, tanh
from hilt._ops.indexing import embedding_lookup
from hilt._ops.layers import (
    avg_pool2d,
    bias_add,
    conv1d,
    conv2d,
    gelu,
    leaky_relu,
    log_softmax,
    max_pool2d,
    relu,
    silu,
    softmax,
    softplus,
    top_k,
)
from hilt._ops.random import dropout

__all__ = [
    "avg_pool2d",
    "bias_add",
    "conv1d",
    "conv2d",
    "dropout",
    "embedding_lookup",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "max_pool2d",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "top_k",
]
