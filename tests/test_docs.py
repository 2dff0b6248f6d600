"""The manual's Python examples print what their comments say, and its commands what it shows."""

import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from assets import fetch

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The last digits of a figure depend on the CPU.
FIGURE = re.compile(r"(?<= )-?[0-9][0-9.e+-]*")
# A page that starts Ray is run by tests/ray_cluster, which keeps Ray on this machine.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := EXAMPLE.findall(page.read_text("utf-8"))) and "ray.init" not in "".join(examples)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    shutil.copy(fetch("silero_vad"), tmp_path / "silero_vad.onnx")
    monkeypatch.chdir(tmp_path)
    source = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert promised
    capsys.readouterr()
    exec(compile(source, page.name, "exec"), {})
    assert capsys.readouterr().out.splitlines() == promised
    for example in "".join(CONSOLE.findall(page.read_text("utf-8"))).split("$ ")[1:]:
        line, _, shown = example.partition("\n")
        done = subprocess.run(
            [sys.executable, "-m", *line.split()], capture_output=True, text=True, check=False
        )
        assert FIGURE.sub("#", done.stdout) == FIGURE.sub("#", shown)


def test_the_chart_shows_the_table():
    table = (ROOT / "docs/benchmarks.md").read_text("utf-8").partition("## Models")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*?) \|.*\| ([0-9.]+) \|[^|]*\|$", table, re.MULTILINE)
    names, ratios = zip(*rows, strict=True)
    texts = [text.text for text in ET.parse(ROOT / "docs/benchmarks.svg").iterfind(".//{*}text")]
    assert "\n".join(names + ratios) in "\n".join(texts)
