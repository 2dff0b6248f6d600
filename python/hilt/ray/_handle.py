"""Handles to tensors in actors."""

from __future__ import annotations

from typing import Any, NoReturn, Self

import numpy as np

from hilt._graph.dtypes import DType
from hilt._graph.values import Array
from hilt.errors import _invalid
from hilt.ray._link import Call, Lease, Link
from hilt.ray._wire import Kept


class RemoteHandle:
    """A tensor that stays in an actor. Fed to that actor it moves no data; fed to another, it goes directly.

    The tensor is freed when the last reference to its handle goes, on `delete()`, or when its session closes.
    """

    __slots__ = ("_about", "_lease", "_link")

    def __init__(self, link: Link, about: Kept) -> None:
        self._link, self._about = link, about
        self._lease: Lease | None = Lease(link, about.id)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._about.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._about.shape

    @property
    def device(self) -> str:
        """The full name of the device that holds the tensor, as its actor knows it."""
        return self._about.device

    @property
    def nbytes(self) -> int:
        """The size of the tensor in bytes."""
        return self._about.nbytes

    def numpy(self) -> Any:
        """Returns a copy of the value."""
        lease = self._held()
        with Call(self._link, self) as call:
            return call.ask("read", lease.id)

    eval = numpy

    def to(self, device: str) -> RemoteHandle:
        """Returns a new handle to the same value, on `device` in the same actor. This one stays valid."""
        lease = self._held()
        with Call(self._link, self) as call:
            return RemoteHandle(self._link, *call.ask("to", lease.id, device))

    def delete(self) -> None:
        """Frees the tensor, for every copy of this handle. A second call does nothing."""
        self._lease = None

    def _held(self) -> Lease:
        if (lease := self._lease) is None:
            self._link.check_open()
            raise _invalid(f"{self!r} was deleted")
        return lease

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise _invalid("a remote tensor cannot be read without a copy")
        value = self.numpy()
        # numpy's own strings lose trailing NULs.
        return np.asarray(value, object if dtype is None and isinstance(value, bytes) else dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError("a remote handle has no truth value: test its .numpy(), or whether it is None")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a remote handle cannot be pickled: use .numpy() for its value")

    def __repr__(self) -> str:
        device = self.device[self.device.find("/device:") :]
        return f"<hilt.ray handle {self.dtype.name}{list(self.shape)} on {device} of {self._link.name}>"
