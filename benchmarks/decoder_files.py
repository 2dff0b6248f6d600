"""The language models' files, and a page of text for them. All forms of a model come from its one export."""

import logging
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fused_llama
from assets import fetch
from made import command, made
from race import Array

PAGE_TOKENS = 1024
_EXPORTER = ["--from", "optimum-onnx[onnxruntime]==0.1.0", "--with", "accelerate", "optimum-cli"]


class Decoder(NamedTuple):
    """A model on Hugging Face, and the shape of its cache."""

    name: str
    repository: str
    layers: int
    key_heads: int
    head_size: int = 64

    def cache(self, length: int, chats: int = 1) -> dict[str, Array]:
        """Return random keys and values for `length` positions."""
        random, shape = np.random.default_rng(0), (chats, self.key_heads, length, self.head_size)
        return {name: random.standard_normal(shape, np.float32) for name in self.state()}

    def state(self) -> dict[str, str]:
        """Return the output that follows each input of the cache."""
        parts = [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]
        return {f"past_key_values.{part}": f"present.{part}" for part in parts}


LLAMA = fused_llama.Llama(
    layers=30, heads=9, key_heads=3, head_size=64, positions=8192, rotary_base=1e5, epsilon=1e-5
)
SMOLLM2 = Decoder("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", LLAMA.layers, LLAMA.key_heads)
DISTILGPT2 = Decoder("distilgpt2", "distilbert/distilgpt2", layers=6, key_heads=12)


def exported(decoder: Decoder) -> Path:
    """Return a decoder as optimum exports it. The first time, that installs PyTorch apart from Hilt."""
    return made(f"{decoder.name}.onnx", partial(_export, decoder.repository))


def fused(bits: int) -> Path:
    """Return SmolLM2 with onnxruntime's own operators, and matrices of 32, 8 or 4 bits."""
    if bits == 32:
        return made(f"{SMOLLM2.name}-fused.onnx", partial(fused_llama.write, exported(SMOLLM2), LLAMA))
    return made(f"{SMOLLM2.name}-fused-q{bits}.onnx", partial(_quantise, fused(32), bits))


def for_hilt(bits: int) -> Path:
    """Return the SmolLM2 that Hilt is given: onnxruntime's file, or in float32 the plain export."""
    return exported(SMOLLM2) if bits == 32 else fused(bits)


def page() -> Array:
    """Return SmolLM2's tokens for the start of "Execution model", from the manual that comes with Python."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in topics["execmodel"].split("\n\n"))
    tokenizer = Tokenizer.from_file(str(fetch("smollm2_tokenizer"))).compile()
    return np.array(tokenizer.encode(text).ids[:PAGE_TOKENS])


def feeds(tokens: Array, seen: int, *, positions: bool) -> dict[str, Array]:
    """Return the inputs for `tokens` that follow `seen` others, for one chat or with a row for each.

    Only a plain export takes their positions.
    """
    rows = np.ascontiguousarray(np.atleast_2d(tokens))
    chats, total = len(rows), seen + rows.shape[1]
    inputs = {"input_ids": rows, "attention_mask": np.ones((chats, total), np.int64)}
    return inputs | {"position_ids": np.arange(seen, total)[None].repeat(chats, 0)} if positions else inputs


def _export(repository: str, path: Path) -> None:
    export = ["export", "onnx", "--model", repository, "--task", "text-generation-with-past"]
    command(sys.executable, "-m", "uv", "tool", "run", *_EXPORTER, *export, "--dtype", "fp32", path.parent)
    path.with_name("model.onnx").replace(path)


def _quantise(source: Path, bits: int, path: Path) -> None:
    """Like Q8_0 and Q4_0: blocks of 32 weights with one scale and no zero point, and int8 activations."""
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    logging.disable(logging.INFO)
    config = nbits.DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=True, accuracy_level=4, bits=bits)
    quantiser = nbits.MatMulNBitsQuantizer(onnx.load(source), bits=bits, algo_config=config)
    quantiser.process()
    path.write_bytes(quantiser.model.model.SerializeToString())
