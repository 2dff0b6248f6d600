"""The manual's Python examples run, and print what their comments say."""

import re
import shutil
from pathlib import Path

import pytest

from assets import fetch

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text("utf-8"))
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
