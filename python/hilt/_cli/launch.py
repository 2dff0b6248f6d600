"""`hilt exec`, which starts Python so that it and its children import Hilt as onnxruntime."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import click

_SEARCH_PATH = str(Path(__file__).with_name("search_path"))


class _Verbatim(click.Command):
    """Leaves every argument to the program, even `--` and, unless it comes first, `--help`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        asks_for_help = bool(args) and args[0] in ctx.help_option_names
        return super().parse_args(ctx, args[:1] if asks_for_help else ["--", *args])


def _environment() -> dict[str, str]:
    if os.pathsep in _SEARCH_PATH:
        raise click.UsageError(f"PYTHONPATH cannot name {_SEARCH_PATH}, as that has a {os.pathsep!r} in it")
    # An empty entry would stand for the working directory.
    path = os.pathsep.join(filter(None, [_SEARCH_PATH, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def _start_of(path: str) -> bytes:
    """A pipe is left unread."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(1024)
    return b""


def _refuse_command(name: str) -> None:
    """Raises if `name` is a command on PATH or a native program, as Python's own error would not say so."""
    is_here = os.path.exists(name)
    if (path := name if is_here else shutil.which(name)) is None:
        return
    start = _start_of(path)
    # A console script may start with a line for `sh`, and on Windows it is a zip file behind a launcher.
    is_script = re.match(rb"#!.*python|#!/bin/sh\n'''exec'", start) or (start and zipfile.is_zipfile(path))
    if is_here and (is_script or b"\0" not in start or start.startswith(MAGIC_NUMBER)):
        return
    if re.fullmatch(r"python[0-9.]*", os.path.basename(name)):
        advice = "Leave it out: hilt exec SCRIPT, or hilt exec -m MODULE"
    elif is_script:
        quoted = shlex.quote(path) if os.name == "posix" else subprocess.list2cmdline([path])
        advice = f"Give its path: hilt exec {quoted}"
    else:
        advice = (
            "It is not a Python program, so Hilt cannot replace its onnxruntime. "
            "If it has a Python API, call that in a script: hilt exec SCRIPT"
        )
    kind = "a binary file" if is_here else "a command on PATH, not a file here"
    raise click.UsageError(f"{name!r} is {kind}. {advice}")


@click.command("exec", cls=_Verbatim, options_metavar="")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def exec_command(arguments: tuple[str, ...]) -> int:
    """Run a Python program with Hilt as its onnxruntime.

    It runs as under `python`, and the exit status is its own. Its child processes get Hilt too, if they keep
    its PYTHONPATH.
    """
    if not arguments:
        raise click.UsageError("give a SCRIPT, or -m MODULE")
    # Some of Python's options, such as -I, would ignore PYTHONPATH and so run the real onnxruntime.
    if arguments[0].startswith("-") and arguments[0][:2] not in ("-", "-c", "-m"):
        raise click.UsageError(
            f"give a SCRIPT or -m MODULE, not {arguments[0]!r}; set Python's options with its "
            "environment variables, such as PYTHONUNBUFFERED"
        )
    _refuse_command(arguments[0])
    command, environment = [sys.executable, *arguments], _environment()
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    # Windows cannot replace a process. Its console sends Ctrl-C to both, and the program decides.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environment)
