"""pyright and mypy accept every example of the docstrings and the manual, and reject plain mistakes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from docstrings import EXAMPLES, IMPORTS, PACKAGE, python_blocks

ROOT = Path(__file__).parents[1]
PAGES = {
    f"page_{page.relative_to(ROOT)}": "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := python_blocks(page.read_text("utf-8")))
}
USES = """
from typing import assert_type
import hilt.compat.v1 as tf
import hilt.debug

x, v = hilt.constant([1.0]), hilt.Variable(1.0)
float(x), int(x), len(x), bool(x), np.from_dlpack(x), np.asarray(x), [0][x], float(v), np.asarray(v)
assert_type(-x[0] * 2 + v @ x < 1, hilt.Tensor)
assert_type(x.op.graph.signatures["name"], hilt.Signature)
with tf.Session() as sess:
    assert_type(sess, tf.Session)
    assert_type(sess.stats(), hilt.Stats)
    sess.run(tf.nn.relu(tf.nn.dropout(x, keep_prob=0.5)), options=tf.RunOptions())
    tf.math.reduce_sum(tf.tanh(x), reduction_indices=0)
    np.from_dlpack(sess.put(1))
    assert_type(hilt.debug.first_nonfinite(sess, x), hilt.debug.Report | None)
"""
# Each line is a mistake.
MISTAKES = """\
hilt.constant(1).nmupy()
(hilt.constant(1) + 1).nmupy()
hilt.tanh(1.0).nmupy()
hilt.Variable(1).nmupy()
hilt.Session(hilt.Graph()).put(1).nmupy()
hilt.Session(hilt.Graph(), "cpu")
hilt.Session(hilt.Graph()).run([], {}, 1.0)
hilt.Session(hilt.Graph()).stats().live_handels
hilt.Session(hilt.Graph()).stream([], stat={})
hilt.Session(hilt.Graph()).put(1, 2)
hilt.Graph().unsupported_ops(1)
hilt.Graph().get_operations()[0].name = "x"
hilt.constant(1).numpy(1)
hilt.reduce_sum(1, keep_dims=True)
hilt.sesion
"""
# Packages that the examples import, and that have no types.
UNTYPED = "onnxruntime.*, tensorflow.*, keras.*, sklearn.*, skl2onnx.*, soundfile.*, tokenizers.*, ray.*"


def pyright(folder):
    settings = {"extraPaths": [str(PACKAGE.parent)], "reportUnusedExpression": False}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    # With JSON for its output, the wrapper does not look for a newer version.
    done = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    return [
        (Path(found["file"]).stem, found["range"]["start"]["line"] + 1, found["message"])
        for found in json.loads(done.stdout)["generalDiagnostics"]
    ]


def mypy(folder):
    (folder / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {PACKAGE.parent}\ncache_dir = {ROOT / '.mypy_cache' / 'examples'}\n"
        "check_untyped_defs = True\nfollow_imports = silent\n"
        f"[mypy-{UNTYPED.replace(' ', '')}]\nignore_missing_imports = True\nfollow_imports = skip\n"
    )
    done = run(folder, "mypy", ".")
    found = re.findall(r"^(.*)\.pyi?:(\d+): error: (.*)", done.stdout, re.MULTILINE)
    return [(name, int(line), message) for name, line, message in found]


def run(folder, *command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done


@pytest.mark.parametrize("checker", [pyright, mypy])
def test_only_the_mistakes_are_rejected(checker, tmp_path):
    assert PAGES
    programs = EXAMPLES | PAGES | {"uses": IMPORTS + USES, "mistakes": IMPORTS + MISTAKES}
    for name, source in programs.items():
        (tmp_path / (re.sub(r"\W", "_", name) + ".py")).write_text(source, "utf-8")
    errors = checker(tmp_path)
    unwanted = [f"{name}:{line}: {message}" for name, line, message in errors if name != "mistakes"]
    assert not unwanted, "\n".join(unwanted)
    lines = (IMPORTS + MISTAKES).splitlines()
    assert [lines[line - 1] for line in sorted({line for _, line, _ in errors})] == MISTAKES.splitlines()
    assert [message for _, _, message in errors if re.search(r"\wBase\b", message)] == []
