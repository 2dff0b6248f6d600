"""Find an ONNX model and its tokenizer, in a folder or on Hugging Face."""

import sys
from pathlib import Path

from tokenizers import CompiledTokenizer, Tokenizer

import hilt

_MODELS = ["model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx"]


def load(source: str) -> tuple[hilt.Graph, CompiledTokenizer]:
    """Return the graph and the tokenizer, or end the program with what is missing."""
    try:
        folder = Path(source)
        if not folder.is_dir():
            from huggingface_hub import snapshot_download

            folder = Path(
                snapshot_download(source, allow_patterns=["tokenizer.json", *(f"{own}*" for own in _MODELS)])
            )
        model = next((folder / name for name in _MODELS if (folder / name).is_file()), None)
        if model is None or not (folder / "tokenizer.json").is_file():
            sys.exit(
                f"error: {source} needs model.onnx and tokenizer.json; `optimum-cli export onnx` writes them"
            )
        return hilt.load(model), Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    except (OSError, ValueError, hilt.errors.OpError) as error:
        sys.exit(f"error: cannot load {source}: {error}")
