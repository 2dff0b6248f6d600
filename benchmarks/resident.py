"""Read this process's use of memory, as Linux counts it."""

import gc
from pathlib import Path
from typing import NamedTuple

from processes import BenchmarkError
from report import KIB


class Resident(NamedTuple):
    """Resident bytes: now, at their highest, and those that no file backs."""

    now: int
    peak: int
    anonymous: int


def resident() -> Resident:
    """Return the memory in use once Python's garbage is collected."""
    # `getrusage` would be portable, but its peak is inherited from the parent process.
    status = Path("/proc/self/status")
    if not status.exists():
        raise BenchmarkError("memory is measured only on Linux")
    gc.collect()
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return Resident(*(int(fields[name].split()[0]) * KIB for name in ("VmRSS", "VmHWM", "RssAnon")))
