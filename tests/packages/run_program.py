"""`run_program.py NAME REPORT` runs a program without a network, and notes what its processes have loaded."""

import contextlib
import importlib
import os
import pickle
import socket
import sys
import time
from pathlib import Path

import psutil


def forbid_network(event, arguments):
    """Ends the process, as a package might swallow an exception."""
    sends = event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    if sends or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        print(f"the program tried to use the network: {event}{arguments}", file=sys.stderr, flush=True)
        os._exit(1)


def note_mapped_files(mapped):
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A worker may just have ended.
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped.setdefault(process.pid, set()).update(line.split(maxsplit=5)[-1] for line in lines)


def main(name, report):
    program = importlib.import_module(f"programs.use_{name}")
    results, mapped, seconds = {}, {}, 0.0
    started = time.perf_counter()
    for key, value in program.results():
        seconds += time.perf_counter() - started
        results[key] = value
        note_mapped_files(mapped)
        started = time.perf_counter()
    seconds += time.perf_counter() - started
    Path(report).write_bytes(pickle.dumps((results, mapped, seconds)))


# Outside `main`, so that it holds in multiprocessing's workers too.
sys.addaudithook(forbid_network)

if __name__ == "__main__":
    main(*sys.argv[1:])
