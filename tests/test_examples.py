"""The examples that need no download, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file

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
