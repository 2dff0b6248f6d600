"""The options of sessions and runs. Those that only tune onnxruntime are kept, and have no effect."""

from __future__ import annotations

import copy
import enum
import numbers
import os
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from hilt import _native
from hilt.onnxruntime._errors import Fail, NotImplemented, status

_T = TypeVar("_T")
# With these keys, onnxruntime reads other weights, or writes a file that the program will look for.
_REFUSED_ENTRIES = ("session.model_external_initializers_file_folder_path", "ep.context_enable")


def _as_in_onnxruntime(choices: type[_T]) -> type[_T]:
    """Has an enum's members print as their names, and all be true. A base class would show in `help()`."""
    kind: Any = choices
    kind.__str__, kind.__bool__ = enum.Enum.__str__, lambda self: True
    return choices


@_as_in_onnxruntime
class ExecutionMode(enum.IntEnum):
    """Whether onnxruntime runs independent nodes at once. Hilt spreads each kernel over its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@_as_in_onnxruntime
class ExecutionOrder(enum.IntEnum):
    """How onnxruntime sorts nodes. Hilt has one order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@_as_in_onnxruntime
class GraphOptimizationLevel(enum.IntEnum):
    """How far onnxruntime rewrites a graph. Hilt always compiles in full."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


def _as_type_of(default: _T, value: Any, name: str) -> _T:
    kind: Any = type(default)
    others = {bool: numbers.Real | np.bool | None, int: numbers.Integral}
    if kind is str and isinstance(value, bytes):
        value = os.fsdecode(value)
    if not isinstance(value, others.get(kind, kind)):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    converted: _T = kind(value)
    return converted


class _Option(Generic[_T]):
    """An attribute that takes only values of its default's type."""

    def __init__(self, default: _T) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, options: SessionOptions | RunOptions | None, owner: type) -> _T:
        return self._default if options is None else options._values.get(self._name, self._default)

    def __set__(self, options: SessionOptions | RunOptions, value: _T) -> None:
        options._values[self._name] = _as_type_of(self._default, value, self._name)


def _new_entry(key: str, value: str) -> dict[str, str]:
    return {_as_type_of("", key, "a key"): _as_type_of("", value, "a value")}


def _entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._entries:
        raise RuntimeError(f"{type(options).__name__} does not have configuration with key: {key}")
    return options._entries[key]


def _refuse(what: str) -> NoReturn:
    raise status(NotImplemented, f"Hilt does not support {what}")


class SessionOptions:
    """How to make a session. Threads, profiling and free dimensions take effect."""

    # A misspelt option is an error.
    __slots__ = ("__weakref__", "_entries", "_sizes_by_denotation", "_sizes_by_name", "_values")

    logid = _Option("")
    log_severity_level = _Option(-1)
    log_verbosity_level = _Option(0)
    intra_op_num_threads = _Option(0)
    inter_op_num_threads = _Option(0)
    use_per_session_threads = _Option(True)
    enable_profiling = _Option(False)
    profile_file_prefix = _Option("onnxruntime_profile_")
    optimized_model_filepath = _Option("")
    enable_cpu_mem_arena = _Option(True)
    enable_mem_pattern = _Option(True)
    enable_mem_reuse = _Option(True)
    use_deterministic_compute = _Option(False)
    execution_mode = _Option(ExecutionMode.ORT_SEQUENTIAL)
    execution_order = _Option(ExecutionOrder.DEFAULT)
    graph_optimization_level = _Option(GraphOptimizationLevel.ORT_ENABLE_ALL)

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._entries: dict[str, str] = {}
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}

    def _copy(self) -> Self:
        return copy.deepcopy(self)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        """Keeps an entry. One that names other weights, or asks for a compiled model, raises."""
        if key in _REFUSED_ENTRIES and value not in ("", "0"):
            _refuse(f"the session option {key!r}")
        self._entries |= _new_entry(key, value)

    def get_session_config_entry(self, key: str, /) -> str:
        """Returns an entry, or raises `RuntimeError`."""
        return _entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fixes the inputs' axes that have this name."""
        self._sizes_by_name[name] = _as_type_of(0, size, "a size")

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Fixes the inputs' axes that have this denotation, in any letter case."""
        self._sizes_by_denotation[denotation.lower()] = _as_type_of(0, size, "a size")

    def has_providers(self) -> bool:
        """Returns false: providers are given to the session."""
        return False

    def register_custom_ops_library(self, path: str, /) -> None:
        """Raises `Fail`, as such a library is written against onnxruntime's own."""
        raise status(Fail, f"Hilt cannot load the custom op library {path!r}, which needs onnxruntime itself")

    def add_initializer(self, name: str, value: Any, /) -> None:
        """Raises `NotImplemented`."""
        _refuse("replacing a model's weights by an option; feed an overridable initializer instead")

    def add_external_initializers(self, names: Any, values: Any, /) -> None:
        """Raises `NotImplemented`."""
        _refuse("external weights from memory; load the model by its path")

    def add_external_initializers_from_files_in_memory(
        self, names: Any, buffers: Any, lengths: Any, /
    ) -> None:
        """Raises `NotImplemented`."""
        _refuse("external weights from memory; load the model by its path")


class RunOptions:
    """How to run. Setting `terminate`, from any thread, stops the runs that were given these options."""

    __slots__ = ("__weakref__", "_entries", "_stop", "_values")

    logid = _Option("")
    log_severity_level = _Option(-1)
    log_verbosity_level = _Option(0)
    only_execute_path_to_fetches = _Option(False)

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._entries: dict[str, str] = {}
        self._stop = _native.StopFlag()

    @property
    def terminate(self) -> bool:
        """While it is true, runs with these options raise `Fail`."""
        return self._stop.is_set

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.set(_as_type_of(False, value, "terminate"))

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        """Keeps an entry."""
        self._entries |= _new_entry(key, value)

    def get_run_config_entry(self, key: str, /) -> str:
        """Returns an entry, or raises `RuntimeError`."""
        return _entry(self, key)

    def add_active_adapter(self, adapter: Any, /) -> None:
        """Raises `NotImplemented`."""
        _refuse("LoRA adapters; feed their weights as inputs")
