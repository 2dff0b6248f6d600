"""The settings of the whole process."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import hilt

# The release of onnxruntime whose API this follows. Programs compare it to choose which calls to make.
VERSION = "1.32.0"


@dataclass
class _Settings:
    seed: int | None = None
    threads: int = 0


settings = _Settings()


def get_version_string() -> str:
    """Returns the release of onnxruntime whose API this module follows."""
    return VERSION


def get_build_info() -> str:
    """Returns a line that names Hilt and its version."""
    return f"Hilt {hilt.__version__}, with the API of onnxruntime {VERSION}"


def set_seed(seed: int, /) -> None:
    """Seeds the random operators of later sessions that have no seed of their own. The draws are Hilt's."""
    settings.seed = operator.index(seed) % 2**64


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the threads of later sessions whose `use_per_session_threads` is off."""
    settings.threads = operator.index(intra_op_num_threads)


def set_default_logger_severity(severity: int, /) -> None:
    """Checks the level. Hilt writes no log."""
    if not 0 <= operator.index(severity) <= 4:
        raise RuntimeError("Invalid logging severity. 0:Verbose, 1:Info, 2:Warning, 3:Error, 4:Fatal")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Does nothing, as Hilt writes no log."""


def enable_telemetry_events() -> None:
    """Does nothing, as Hilt has no telemetry."""


def disable_telemetry_events() -> None:
    """Does nothing, as Hilt has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing, as Hilt finds CUDA's libraries when a session first needs them."""
