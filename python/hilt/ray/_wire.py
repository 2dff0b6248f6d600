"""What a caller and its actor say to each other.

Messages are plain pickles. Ray's own serialiser is slower for small arrays, and gives them back read-only.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from hilt._graph.dtypes import DType
from hilt._graph.values import Array
from hilt.errors import OpError

# Each call numbers what it makes from a block of its own, so that all of it can be freed without the reply.
BLOCK = 2**32
SMALL_ARRAY_BYTES = 2**14


def _reduce_array(array: Array) -> Any:
    # This loads in a third of the time of numpy's own form, at the price of a copy.
    if array.nbytes <= SMALL_ARRAY_BYTES and array.dtype.kind in "biuf":
        return np.ndarray, (array.shape, array.dtype, bytearray(array.tobytes()))
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Pickler(pickle.Pickler):
    dispatch_table = {np.ndarray: _reduce_array}  # noqa: RUF012


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def reword(error: OpError, message: str) -> None:
    error.message, error.args = message, (error.node_def, error.op, message)


class Held(NamedTuple):
    """A feed that the actor already holds."""

    id: int


class Sent(NamedTuple):
    """A feed from another actor: its position among the objects that come with the call."""

    position: int


class Exact(NamedTuple):
    """A feed that must not be converted to another dtype."""

    value: Any


class Kept(NamedTuple):
    """A result that stays in the actor."""

    id: int
    dtype: DType
    shape: tuple[int, ...]
    device: str
    nbytes: int


class Failure(NamedTuple):
    """A pickled error, and which step of a batch raised it."""

    error: bytes
    position: int | None
