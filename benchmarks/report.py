"""Print results as a plain table."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

PACKAGES = ("hilt", "numpy", "onnxruntime", "openvino", "jax", "tensorflow", "tensorflow-cpu", "torch")
KIB, MIB = 2**10, 2**20


class Row(NamedTuple):
    """One line of the table. `met` is None where there is no target, as for a peer's time."""

    label: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: "met", False: "MISSED"}[self.met]
        return f"  {self.label:<36} {self.measured:<32} {self.target:<26} {verdict}".rstrip()


def duration(seconds: float) -> str:
    """Format a time to three digits."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def cores() -> int:
    """Count the processors that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine() -> str:
    """Describe the CPU and the versions being measured."""
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{_cpu_name()}, {cores()} cores, {platform.system()}, Python {platform.python_version()}\n{versions}"
    )


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # A virtual machine often hides the model, and then the vector width is what tells CPUs apart.
    simd = [flag for flag in ("avx512f", "avx2") if flag in fields.get("flags", "").split()]
    return f"{name} ({simd[0]})" if simd else name
