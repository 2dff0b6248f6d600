"""Files of arrays: numpy's, and safetensors."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hilt._graph.values import Array
from hilt.debug import load_dump
from hilt.errors import InvalidArgumentError, _invalid

_STARTS = {
    "safetensors": re.compile(rb".{4}\0{4}\{", re.DOTALL),
    "npy": re.compile(rb"\x93NUMPY"),
    "npz": re.compile(rb"PK\x03\x04.{26,}?\.npy|PK\x05\x06", re.DOTALL),
}


def format_of(path: str) -> str | None:
    """Returns which of those formats a file starts as, if any. A pipe is left unread."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        head = file.read(4096)
    return next((name for name, start in _STARTS.items() if start.match(head)), None)


@contextlib.contextmanager
def _numpy_file(path: str) -> Iterator[Any]:
    """Gives an array, or a mapping of arrays that are read when they are asked for."""
    try:
        with open(path, "rb") as file:
            yield np.load(file, allow_pickle=False)
        return
    except (OSError, InvalidArgumentError, MemoryError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except Exception as error:  # numpy passes on the errors of zipfile, zlib and Python's tokenizer.
        cause = f"it is damaged ({error})"
        if "pickle" in str(error):
            cause = "it is not a numpy file, or it holds pickled objects, which are never loaded"
    raise _invalid(f"cannot read {path!r}: {cause}")


def read_named(path: str) -> Mapping[str, Array | None]:
    """Returns all the arrays of a `.npz` or safetensors file. A dump has `None` for a resource."""
    if format_of(path) == "safetensors":
        return load_dump(path)
    with _numpy_file(path) as loaded:
        if isinstance(loaded, np.ndarray):
            raise _invalid("it is one array without a name; expected a .npz file")
        return {key: np.asarray(loaded[key]) for key in loaded.files}


def read_one(path: str, key: str | None, *names: str) -> Array:
    """Without a `key`, a `.npz` file gives its only array, or the first that it has of `names`."""
    with _numpy_file(path) as loaded:
        keys = [] if isinstance(loaded, np.ndarray) else loaded.files
        if key is None and isinstance(loaded, np.ndarray):
            return loaded
        name = next((name for name in names if name in keys), names[0])
        wanted = key if key is not None else keys[0] if len(keys) == 1 else name
        if wanted not in keys:
            raise _invalid(f"it has no array {wanted!r}; its names are {keys[:8]}")
        return np.asarray(loaded[wanted])
