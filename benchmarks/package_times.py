"""Time programs that use packages built on onnxruntime, under `python` and under `hilt exec`.

"Process" is from start to exit. "Job" leaves out starting Python and the imports: it is loading the models,
running them, and the package's own work around that. A ratio above 1 means that Hilt is ahead.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from package_runs import PROGRAMS, Run, prepare, run

from processes import prepare_environment
from race import alternate
from report import cores, duration


def _comparison(real: list[float], hilt: list[float]) -> str:
    theirs, ours = statistics.median(real), statistics.median(hilt)
    return f"{duration(theirs):>14}{duration(ours):>10}{theirs / ours:>7.2f}"


def _row(name: str, rounds: int) -> str:
    runs: dict[bool, list[Run]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        prepare(name, Path(folder))
        # The first round fills the caches of files and of compiled code.
        for through_hilt in alternate(list(runs), rounds + 1):
            runs[through_hilt].append(run(name, Path(folder), through_hilt))
    process = ([each.process_seconds for each in own[1:]] for own in runs.values())
    job = ([each.job_seconds for each in own[1:]] for own in runs.values())
    return f"{name:<18}{_comparison(*process)}{_comparison(*job)}"


def main() -> None:
    """Print a row for each program that is asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"default: {' '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in PROGRAMS]:
        parser.error(f"unknown program {', '.join(unknown)}; choose from {', '.join(PROGRAMS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    prepare_environment()
    print(f"Medians of {arguments.rounds} rounds, on {cores()} cores\n{'':<21}{'Process':<31}Job")
    print(" " * 18 + f"{'onnxruntime':>14}{'Hilt':>10}{'ratio':>7}" * 2)
    for name in arguments.names or PROGRAMS:
        print(_row(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
