"""Make a file once, into the cache."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from assets import cache_dir
from processes import BenchmarkError, in_fresh_process


def made(name: str, write: Callable[[Path], object]) -> Path:
    """Return a cached file. If it is missing, `write` makes it in a scratch folder, in a process apart."""
    path = cache_dir() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            staged = Path(folder, path.name)
            in_fresh_process(f"making {name}", partial(write, staged))
            staged.replace(path)
    return path


def command(*words: object, **options: Any) -> str:
    """Run a program and return its output, or raise with the end of what it said."""
    line = [str(word) for word in words]
    try:
        done = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False, **options)
    except OSError as error:
        raise BenchmarkError(f"cannot run {line[0]}: {error}") from error
    if done.returncode:
        said = "\n".join((done.stderr.strip() or done.stdout).splitlines()[-5:])
        raise BenchmarkError(f"{' '.join(line)} ended with status {done.returncode}: {said}")
    return str(done.stdout)
