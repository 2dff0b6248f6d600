"""`hilt exec`, which starts Python so that it and its children import Hilt as onnxruntime."""

import os
import signal
import subprocess
import sys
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
    command, environment = [sys.executable, *arguments], _environment()
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    # Windows cannot replace a process. Its console sends Ctrl-C to both, and the program decides.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environment)
