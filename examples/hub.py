"""Find an ONNX model and its tokenizer, in a folder or on Hugging Face."""

import sys
from pathlib import Path
from typing import Literal

from tokenizers import CompiledTokenizer, Tokenizer

import hilt

_MODELS = ["model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx"]
_HINT = "`optimum-cli export onnx` writes one"


def folder(source: str, *files: str) -> Path:
    """Return a folder itself, the one that a file is in, or one with those `files` that a repository has."""
    path = Path(source)
    if path.exists():
        return path if path.is_dir() else path.parent
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=list(files)))
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {source}: {error}")


def graph(source: str, weights: Literal["int8", "int4"] | None = None) -> hilt.Graph:
    """Return the model in a file, a folder or a repository, or end the program with what is wrong."""
    found = folder(source, *(f"{name}*" for name in _MODELS))
    model = next(filter(Path.is_file, [Path(source), *(found / name for name in _MODELS)]), None)
    if model is None:
        sys.exit(f"error: {source} has no model.onnx; {_HINT}")
    try:
        return hilt.load(model, weights=weights)
    except (OSError, ValueError, hilt.errors.OpError) as error:
        sys.exit(f"error: cannot load {source}: {error}")


def tokenizer(source: str) -> CompiledTokenizer:
    """Return the tokenizer in a folder or a repository, or end the program with what is wrong."""
    path = folder(source, "tokenizer.json") / "tokenizer.json"
    if not path.is_file():
        sys.exit(f"error: {path.parent} has no tokenizer.json; {_HINT}")
    try:
        return Tokenizer.from_file(str(path)).compile()
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {path}: {error}")
