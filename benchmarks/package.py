"""What the package itself costs: its import time and the size of its wheel."""

import compileall
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import hilt
from processes import BenchmarkError
from report import Row, duration

IMPORT_SECONDS = 0.030
WHEEL_MEGABYTES = 15
DIST = Path(__file__).resolve().parents[1] / "dist"

# A bare interpreter, as a worker has already imported modules that Hilt would otherwise pay for.
_TIME_IMPORT = "import numpy, time; t = time.perf_counter(); import hilt; print(time.perf_counter() - t)"


def import_time(rounds: int) -> Iterator[Row]:
    """Importing Hilt after numpy."""
    # As pip does on installing. A source tree has no bytecode if Python is told not to write it.
    compileall.compile_dir(Path(hilt.__file__).parent, quiet=1)
    seconds = statistics.median(_import_seconds() for _ in range(rounds))
    yield Row(
        "import hilt", duration(seconds), f"at most {duration(IMPORT_SECONDS)}", seconds <= IMPORT_SECONDS
    )


def wheel_size(rounds: int) -> Iterator[Row]:
    """The size of the newest wheel in dist/."""
    wheel = max(DIST.glob("*.whl"), key=lambda path: path.stat().st_mtime, default=None)
    if wheel is None:
        raise BenchmarkError("no wheel in dist/; build one with `maturin build --release --out dist`")
    megabytes = wheel.stat().st_size / 1e6
    yield Row("wheel", f"{megabytes:.1f} MB", f"under {WHEEL_MEGABYTES} MB", megabytes < WHEEL_MEGABYTES)


def _import_seconds() -> float:
    result = subprocess.run([sys.executable, "-c", _TIME_IMPORT], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BenchmarkError(f"import failed with status {result.returncode}: {result.stderr.strip()}")
    return float(result.stdout)
