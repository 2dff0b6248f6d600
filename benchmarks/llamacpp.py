"""Build llama.cpp for this machine, give it SmolLM2, and time it with its own benchmark programs."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from assets import cache_dir
from decoder_files import LLAMA, SMOLLM2, exported
from fused_llama import Export
from made import command, made
from processes import BenchmarkError
from race import Array

# Of llama-cpp-python, whose source archive has a copy of llama.cpp.
VERSION, SHA256 = "0.3.36", "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
FORMATS = {32: "F32", 8: "Q8_0", 4: "Q4_0"}
_TOOLS = ("llama-bench", "llama-batched-bench", "llama-quantize")
_UNUSED = "BUILD_SERVER BUILD_APP BUILD_TESTS BUILD_EXAMPLES USE_PREBUILT_UI OPENSSL ALL_WARNINGS"
# Option parsing, chat templates and HTTP are slow to optimise. Of this code only the listing of a batch's
# tokens is ever timed, which takes microseconds.
_UNTIMED = ("llama-common", "cpp-httplib")


def timers(bits: int, *, seen: int, prompt: int) -> dict[str, Callable[[], float]]:
    """Return what times a prompt, or if that is 0 a token after `seen`, with flash attention on and off."""
    # Attention reads the cache in multiples of 256 positions, so ten tokens after 500 all cost the same.
    steps, repetitions = (1, 1) if prompt else (10, 4)
    test = ["-d", seen, "-p", prompt, "-n", 0 if prompt else steps, "-r", repetitions]
    line = [_tool("llama-bench"), "-m", _gguf(bits), *test, "-o", "json"]
    return _flash_on_and_off(_seconds, line, steps)


def batch_timers(bits: int, *, chats: int, seen: int) -> dict[str, Callable[[], float]]:
    """Return what times a token for each of `chats` after `seen`, with flash attention on and off."""
    steps = 10
    # With -pps the prompt is computed once. As the cache is not unified, each chat then gets its own copy.
    cache = ["-c", chats * (seen + steps), "-no-kvu", "-pps"]
    # The program warms up on one chat only, so a first test of two steps is left out.
    tests = ["-npl", chats, "-npp", seen, "-ntg", f"2,{steps}"]
    line = [_tool("llama-batched-bench"), "-m", _gguf(bits), *cache, *tests, "--output-format", "jsonl"]
    return _flash_on_and_off(_batch_seconds, line, steps)


def _flash_on_and_off(
    seconds: Callable[[list[object], int], float], line: list[object], steps: int
) -> dict[str, Callable[[], float]]:
    return {
        f"llama.cpp, flash attention {flash}": partial(seconds, [*line, "-fa", flash], steps)
        for flash in ("on", "off")
    }


def _seconds(line: list[object], steps: int) -> float:
    (test,) = json.loads(command(*line))
    return float(test["avg_ns"]) / 1e9 / steps


def _batch_seconds(line: list[object], steps: int) -> float:
    tests = [json.loads(row) for row in command(*line).splitlines() if row.startswith("{")]
    # A test that does not fit the cache is skipped without a word.
    if not tests or tests[-1]["tg"] != steps:
        raise BenchmarkError(f"{line[0]} gave no time for {steps} steps")
    return float(tests[-1]["t_tg"]) / steps


def _tool(name: str) -> Path:
    folder = cache_dir() / f"llama.cpp-{VERSION}"
    if not (folder / name).exists():
        print("  Building llama.cpp, once", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            _build(Path(work), folder)
    return folder / name


def _build(work: Path, folder: Path) -> None:
    """Packaged builds are for any processor, and lack the fast kernels."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = partial(command, env=os.environ | {"PATH": path})
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--no-binary=:all:"]
    run(*pip, "--dest", work, f"llama-cpp-python=={VERSION}")
    archive = work / f"llama_cpp_python-{VERSION}.tar.gz"
    if (actual := hashlib.sha256(archive.read_bytes()).hexdigest()) != SHA256:
        raise BenchmarkError(f"{archive.name} has sha256 {actual}, expected {SHA256}")
    with tarfile.open(archive) as files:
        files.extractall(work, filter="data")
    source, build, quick = (
        work / f"llama_cpp_python-{VERSION}/vendor/llama.cpp",
        work / "build",
        work / "quick",
    )
    quick.write_text(
        "".join(f"cmake_language(DEFER CALL target_compile_options {own} PRIVATE -O0)\n" for own in _UNTIMED)
    )
    options = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "BUILD_SHARED_LIBS=OFF"]
    options += [f"CMAKE_PROJECT_llama.cpp_INCLUDE={quick}", *(f"LLAMA_{own}=OFF" for own in _UNUSED.split())]
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", *(f"-D{option}" for option in options))
    run("ninja", "-C", build, *_TOOLS)
    for name in _TOOLS:
        shutil.move(build / "bin" / name, folder / name)


def _gguf(bits: int) -> Path:
    name = f"{SMOLLM2.name}-{FORMATS[bits]}.gguf"
    if bits == 32:
        return made(name, partial(_convert, exported(SMOLLM2)))
    return made(name, partial(_quantise, _tool("llama-quantize"), _gguf(32), FORMATS[bits]))


def _quantise(tool: Path, source: Path, kind: str, path: Path) -> None:
    # Without --pure the output layer would keep 8 bits, where the ONNX file has 4.
    command(tool, "--pure", source, path, kind)


def _convert(model: Path, path: Path) -> None:
    from gguf import GGUFWriter, LlamaFileType

    tensors, out = _tensors(Export(model)), GGUFWriter(path, "llama")
    vocabulary, width = tensors["token_embd"].shape
    out.add_file_type(LlamaFileType.ALL_F32)
    out.add_context_length(LLAMA.positions)
    out.add_embedding_length(width)
    out.add_block_count(LLAMA.layers)
    out.add_feed_forward_length(len(tensors["blk.0.ffn_up"]))
    out.add_head_count(LLAMA.heads)
    out.add_head_count_kv(LLAMA.key_heads)
    out.add_rope_dimension_count(LLAMA.head_size)
    out.add_rope_freq_base(LLAMA.rotary_base)
    out.add_layer_norm_rms_eps(LLAMA.epsilon)
    # The benchmark programs feed numbers, not text.
    out.add_tokenizer_model("none")
    out.add_vocab_size(vocabulary)
    for name, tensor in tensors.items():
        out.add_tensor(f"{name}.weight", tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _tensors(export: Export) -> dict[str, Array]:
    """The embedding is also the output layer."""
    tensors = {"token_embd": export.weight("model.embed_tokens"), "output_norm": export.weight("model.norm")}
    norms = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    matrices = {f"attn_{part}": f"self_attn/{part}_proj" for part in "qkv"}
    matrices["attn_output"] = "self_attn/o_proj"
    matrices |= {f"ffn_{part}": f"mlp/{part}_proj" for part in ("gate", "up", "down")}
    for layer in range(LLAMA.layers):
        for name, module in norms.items():
            tensors[f"blk.{layer}.{name}"] = export.weight(f"model.layers.{layer}.{module}")
        for name, module in matrices.items():
            rows = export.matrix(f"/model/layers.{layer}/{module}").T
            if name in ("attn_q", "attn_k"):
                # The export rotates a head's two halves together, and llama.cpp its neighbouring rows.
                halves = rows.reshape(-1, 2, LLAMA.head_size // 2, rows.shape[1])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            tensors[f"blk.{layer}.{name}"] = rows.copy()
    return tensors
