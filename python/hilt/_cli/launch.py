"""`hilt exec`, which starts Python so that it and its children import Hilt as onnxruntime."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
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


def _is_python_program(path: str) -> bool:
    """A console script may start with a line for `sh`, and on Windows it is a zip file behind a launcher."""
    try:
        with open(path, "rb") as file:
            head = file.read(1024)
    except OSError:
        return False
    return bool(re.match(rb"#!.*python|#!/bin/sh\n'''exec'", head)) or zipfile.is_zipfile(path)


def _refuse_command(name: str) -> None:
    """Raises if `name` is a command on PATH, of which Python would say only that there is no such file."""
    if os.path.exists(name) or (path := shutil.which(name)) is None:
        return
    if re.fullmatch(r"python[0-9.]*", name):
        advice = "Leave it out: hilt exec SCRIPT, or hilt exec -m MODULE"
    elif _is_python_program(path):
        quoted = shlex.quote(path) if os.name == "posix" else subprocess.list2cmdline([path])
        advice = f"Give its path: hilt exec {quoted}"
    else:
        advice = (
            "It is not a Python program, so Hilt cannot replace its onnxruntime. "
            "If it has a Python API, call that in a script: hilt exec SCRIPT"
        )
    raise click.UsageError(f"{name!r} is a command on PATH, not a file here. {advice}")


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
