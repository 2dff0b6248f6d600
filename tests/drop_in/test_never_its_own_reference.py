"""A comparison with onnxruntime is with the real one, or is refused."""

import subprocess
import sys

import pytest
from onnx import parser

REFUSAL = "would be compared with itself"
COMPARE = """
import hilt, hilt.debug, hilt.onnxruntime, sys
def compare():
    sess = hilt.Session(hilt.load("model.onnx"))
    print(hilt.debug.first_divergence(sess, "y", {"x": [1, 2]}, "onnxruntime"))
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Tanh(x) }'
    (tmp_path / "model.onnx").write_bytes(parser.parse_model(text).SerializeToString())


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def test_importing_hilts_module_leaves_the_comparison_alone():
    done = python("-c", f"{COMPARE}compare(); print(sys.modules['onnxruntime'].__name__)")
    assert (done.stdout, done.stderr) == ("None\nonnxruntime\n", "")


@pytest.mark.parametrize(
    "swap",
    [
        "hilt.onnxruntime.install()",
        "sys.modules['onnxruntime'] = hilt.onnxruntime",
        "import onnxruntime; onnxruntime.InferenceSession = hilt.onnxruntime.InferenceSession",
    ],
)
def test_it_is_refused_where_hilt_stands_in(swap):
    done = python("-c", f"{COMPARE}{swap}; compare()")
    last = done.stderr.splitlines()[-1]
    assert (done.stdout, "FailedPreconditionError" in last, REFUSAL in last) == ("", True, True)


def test_the_command_fails_under_hilt_exec():
    diff = ["-m", "hilt", "diff", "model.onnx", "-i", "x=ones", "--against"]
    assert python(*diff, "onnxruntime").returncode == 0
    assert python("-m", "hilt", "exec", *diff, "cpu").returncode == 0
    done = python("-m", "hilt", "exec", *diff, "onnxruntime")
    assert (done.returncode, done.stdout) == (2, "")
    assert REFUSAL in " ".join(done.stderr.split())
