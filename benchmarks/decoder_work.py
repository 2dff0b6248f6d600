"""Count what a decoder's token must read, and what it or a prompt must compute."""

from pathlib import Path

import numpy as np

from decoder_files import LLAMA, SMOLLM2, Decoder, exported
from fused_llama import Export, transposed_weights
from race import Array

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")


def token_bytes(decoder: Decoder, model: Path, seen: int) -> int:
    """Return the size of the cache and of the products' weights. Of a lookup table, a token reads one row."""
    import onnx

    graph = onnx.load(model).graph
    turned = transposed_weights(graph)
    operands = {
        turned.get(name, name) for node in graph.node if node.op_type in _PRODUCTS for name in node.input
    }
    weights = (onnx.numpy_helper.to_array(own) for own in graph.initializer if own.name in operands)
    return sum(map(_held_bytes, weights)) + sum(part.nbytes for part in decoder.cache(seen).values())


def prompt_operations(length: int) -> int:
    """Return the arithmetic of SmolLM2's products and causal attention, up to the last position's logits."""
    return _operations(length, pairs=length * (length + 1) // 2)


def token_operations(seen: int) -> int:
    """Return the same for one token that follows `seen` others."""
    return _operations(1, pairs=seen + 1)


def _operations(length: int, pairs: int) -> int:
    export = Export(exported(SMOLLM2))
    sizes = {module: export.matrix(module).size for module in export.matrices}
    head = sizes.pop("/lm_head")
    attention = 2 * pairs * LLAMA.layers * LLAMA.heads * LLAMA.head_size
    return 2 * (length * sum(sizes.values()) + head + attention)


def _held_bytes(weight: Array) -> int:
    """Hilt holds a float32 weight in 16 bits if that changes no value."""
    import ml_dtypes

    halves = (ml_dtypes.bfloat16, np.float16) if weight.dtype == np.float32 else ()
    return 2 * weight.size if any((weight.astype(half) == weight).all() for half in halves) else weight.nbytes
