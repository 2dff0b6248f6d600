"""Execution providers, as names for Hilt's devices."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

from hilt._graph.graph import Graph
from hilt._runtime.session import Session
from hilt.errors import UnavailableError

CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
_KINDS = {CUDA: "cuda", WEBGPU: "wgpu", CPU: "cpu"}

Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[Any, Any]] | None


@functools.cache
def is_present(device: str) -> bool:
    """Returns whether this machine has one of Hilt's devices."""
    try:
        Session(Graph(), device=device).close()
    except UnavailableError:
        return False
    return True


def provider_of(device: str) -> str:
    """Returns the provider for a device's name in any form."""
    return next(name for name, kind in _KINDS.items() if kind in device.lower())


def get_all_providers() -> list[str]:
    """Returns the providers that Hilt has, on this machine or not."""
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """Returns CUDA's provider, if it can be used, and the CPU's.

    WebGPU's is used only when named: many programs pass this list on, and any graphics adapter would then
    take their work from a faster CPU.
    """
    return [name for name in (CUDA, CPU) if is_present(_KINDS[name])]


def get_device() -> str:
    """Returns `"GPU"` if CUDA can be used, and otherwise `"CPU"`."""
    return "GPU" if is_present("cuda") else "CPU"


def _pairs(providers: Providers, options: ProviderOptions) -> list[Any]:
    if providers is None:
        return []
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a sequence, not {type(providers).__name__}")
    if options is None:
        return [(each, {}) if isinstance(each, str) else each for each in providers]
    if not isinstance(options, Sequence) or len(options) != len(providers):
        raise ValueError("provider_options must be a sequence with one dict for each provider")
    return list(zip(providers, options, strict=True))


def _device(name: str, options: dict[str, str]) -> str:
    number = options.get("device_id", "0") if name == CUDA else "0"
    if not number.isdecimal():
        raise ValueError(f"device_id must be a number, not {number!r}")
    return f"{_KINDS[name]}:{number}"


def choose(providers: Providers, options: ProviderOptions) -> tuple[str, dict[str, dict[str, str]]]:
    """Returns the device of the first provider that can be used, and the options of all such, in order."""
    usable: dict[str, dict[str, str]] = {}
    for pair in _pairs(providers, options):
        if not (
            isinstance(pair, tuple)
            and len(pair) == 2
            and isinstance(pair[0], str)
            and isinstance(pair[1], dict)
        ):
            raise ValueError(
                f"a provider is a name, or a tuple of a name and a dict of options, not {pair!r}"
            )
        name, own = pair[0], {str(key): str(value) for key, value in pair[1].items()}
        if name in usable:
            warnings.warn(f"Duplicate provider {name!r} encountered, ignoring.", stacklevel=4)
        elif name in _KINDS and is_present(_device(name, own)):
            usable[name] = {} if name == CPU else own
        else:
            available = ", ".join(get_available_providers())
            message = f"Specified provider {name!r} is not in available provider names: {available}"
            warnings.warn(message, stacklevel=4)
    usable.setdefault(CPU, {})
    return _device(*next(iter(usable.items()))), usable
