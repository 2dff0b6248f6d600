"""The `hilt` command. Nothing else imports click or rich."""

import io
import signal
import sys
import traceback
import warnings

import click

from hilt._cli import screen
from hilt._cli.commands import hilt_command
from hilt.errors import OpError

_FAILURE, _INTERRUPTED = 2, 130


def main() -> int:
    """Returns 0, or 1 for a finding, or 2 for a failure."""
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: screen.complain("warning", str(message))
    try:
        expands = sys.argv[1:2] != ["exec"]
        return hilt_command.main(prog_name="hilt", standalone_mode=False, windows_expand_args=expands) or 0
    except click.ClickException as error:
        error.show()
    except click.Abort:
        return _INTERRUPTED
    except (OpError, OSError, MemoryError) as error:
        screen.complain("error", str(error) or "out of memory")
    except Exception:  # A fault of Hilt's, which must not pass for a finding.
        traceback.print_exc()
    return _FAILURE
