"""The examples that need no download, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import tiny_decoder
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from assets import fetch

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_digits_are_learnt_saved_and_reloaded(tmp_path):
    output = run("digits.py", tmp_path / "digits.safetensors")
    trained, new, reloaded = map(float, re.findall(r"([\d.]+)%", output))
    assert new < 30
    assert reloaded == trained > 94
    shapes = {name: value.shape for name, value in load_file(tmp_path / "digits.safetensors").items()}
    assert shapes == {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}


def test_the_pipeline_gives_every_level_in_order():
    levels = [line.split()[0] for line in run("pipeline.py").splitlines()]
    assert levels == [f"{volume / 2**0.5:.2f}" for volume in range(1, 11)]


def test_greedy_forks_continue_a_prompt_as_onnxruntime_does(tmp_path):
    (tmp_path / "model.onnx").write_bytes(tiny_decoder.model().SerializeToString())
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(tiny_decoder.VOCABULARY)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    oracle, tokens = onnxruntime.InferenceSession(tmp_path / "model.onnx"), [3, 14, 15]
    for _ in range(30):
        tokens.append(oracle.run(None, tiny_decoder.feeds(0, tokens) | tiny_decoder.EMPTY)[0][0, -1].argmax())
    assert (
        run("generate.py", tmp_path, "3 14 15", "--temperature=0").splitlines()
        == [repr(" ".join(map(str, tokens)))] * 3
    )
    assert len(set(run("generate.py", tmp_path, "3 14 15", "--temperature=5").splitlines())) == 3


def test_a_search_finds_a_meaning_without_its_words(tmp_path):
    (tmp_path / "model.onnx").symlink_to(fetch("minilm"))
    (tmp_path / "tokenizer.json").symlink_to(fetch("minilm_tokenizer"))
    (tmp_path / "lines").write_text(
        "Interest rates rose again.\nA puppy chews my shoes.\n\nBoil the pasta.\n"
    )
    assert (
        run("search.py", tmp_path / "lines", "young dog", "--model", tmp_path)
        .splitlines()[0]
        .endswith("shoes.")
    )
