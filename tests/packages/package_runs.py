"""Run the programs in `programs/`, each of which uses one package, through Hilt or through onnxruntime."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from assets import fetch

_SPEECH = {"speech.wav": "speech"}
_MINILM = {
    "onnx/model.onnx": "minilm",
    "tokenizer.json": "minilm_tokenizer",
    "tokenizer_config.json": "minilm_tokenizer_config",
}
# The files that each program finds in its working directory, and the assets that they are.
PROGRAMS: dict[str, dict[str, str]] = {
    "magika": _SPEECH,
    "onnx_asr": {
        **_SPEECH,
        "whisper/encoder_model.onnx": "whisper_encoder",
        "whisper/decoder_model_merged.onnx": "whisper_decoder",
        "whisper/vocab.json": "whisper_vocabulary",
        "whisper/added_tokens.json": "whisper_added_tokens",
        "silero/silero_vad.onnx": "silero_vad",
    },
    "fastembed": _MINILM,
    "fastembed_workers": _MINILM,
    "faster_whisper": _SPEECH,
    "openwakeword": _SPEECH,
    "piper": {"voice.onnx": "piper_voice", "voice.onnx.json": "piper_config"},
    "rapidocr": {},
    "speechmos": _SPEECH,
}
_OFFLINE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}


class Run(NamedTuple):
    results: dict[str, Any]
    # For each process that was seen, the files that it had mapped.
    mapped: dict[int, set[str]]
    job_seconds: float
    process_seconds: float


def prepare(name: str, folder: Path) -> None:
    """Download what a program needs, and link to it from `folder`."""
    for file, asset in PROGRAMS[name].items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).symlink_to(fetch(asset).resolve())


def run(name: str, folder: Path, through_hilt: bool) -> Run:
    """Run a program in a prepared folder."""
    python = [sys.executable, "-m", "hilt", "exec"] if through_hilt else [sys.executable]
    command = [*python, str(Path(__file__).with_name("run_program.py")), name, "report.pickle"]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | _OFFLINE, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr}")
    results, mapped, job_seconds = pickle.loads((folder / "report.pickle").read_bytes())
    return Run(results, mapped, job_seconds, seconds)
