"""What `hilt.load` takes, as a path or as bytes."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from typing import Protocol, cast, runtime_checkable

from hilt.errors import NotFoundError, _invalid

_URL = re.compile(r"[a-z][a-z0-9]+://")
_GRAPHS = ("ModelProto", "GraphDef", "MetaGraphDef", "SavedModel")


class Readable(Protocol):
    """A file that is open in binary mode."""

    def read(self) -> bytes: ...


@runtime_checkable
class Serializable(Protocol):
    """A protocol buffer, such as an `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


def _path_of(file: Readable) -> str | None:
    """The path that gives the same bytes, if there is one. A `GzipFile` has a name too, but other bytes."""
    raw = file.raw if isinstance(file, io.BufferedReader) else file
    if isinstance(raw, io.FileIO) and isinstance(file, io.IOBase) and not isinstance(raw.name, int):
        with contextlib.suppress(OSError):
            opened = os.fstat(raw.fileno())
            if (
                stat.S_ISREG(opened.st_mode)
                and not file.tell()
                and os.path.samestat(opened, os.stat(raw.name))
            ):
                return os.fsdecode(raw.name)
    return None


def _read(file: Readable) -> bytes:
    contents: bytes | str = ""
    with contextlib.suppress(UnicodeDecodeError):
        contents = file.read()
    if isinstance(contents, str):
        raise TypeError("the model's file is open in text mode: open it with mode 'rb', or give its path")
    if not contents:
        raise _invalid("the model's file is empty, or is at its end: if so, call seek(0) first")
    return bytes(contents)


def _serialized(message: Serializable) -> bytes:
    if (kind := type(message).__name__) not in _GRAPHS:
        advice = ": make one with onnx.helper.make_model" * (kind == "GraphProto")
        raise TypeError(f"expected an onnx.ModelProto or a GraphDef, but got {kind}{advice}")
    try:
        return message.SerializeToString()
    except Exception as error:  # protobuf's error has no base among Python's.
        raise _invalid(
            f"cannot serialise the {kind} ({error}). A model of 2 GiB or more must be saved with external "
            "data, and loaded by its path"
        ) from None


def path_or_contents(model: object) -> str | os.PathLike[str] | bytes:
    """Returns the model's path if it has one, so that the files beside it are found, or else its bytes."""
    if isinstance(model, str) and _URL.match(model) and not os.path.exists(model):
        raise NotFoundError(None, None, f"cannot load {model!r}: it is a URL. Download the model first")
    if isinstance(model, str) and model.startswith("~/") and not os.path.exists("~"):
        raise NotFoundError(None, None, f"cannot load {model!r}: ~ is not expanded. Use os.path.expanduser")
    if isinstance(model, str | os.PathLike | bytes):
        return model
    if isinstance(model, bytearray | memoryview):
        return bytes(model)
    # A temporary file has its methods only by way of `__getattr__`, which `isinstance` does not try.
    if hasattr(model, "read"):
        file = cast(Readable, model)
        return _path_of(file) or _read(file)
    if isinstance(model, Serializable):
        return _serialized(model)
    raise TypeError(
        f"expected a model's path, its bytes, an open file or an onnx.ModelProto, "
        f"but got {type(model).__name__}"
    )
