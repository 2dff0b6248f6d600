"""Eager ops on a session's devices and resources."""

from __future__ import annotations

from typing import Self

from hilt._graph import defaults
from hilt._runtime.session import Session


class Context:
    """A block in which ops run at once, on a session's own devices, handles, variables and queues.

    Make one with `from_session`. It may be entered any number of times, from any thread.
    """

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"expected a hilt.Session, but got {type(session).__name__}")
        self._session, self._native = session, session._context()
        self._native.check_open()

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """Returns a context for `session`. It borrows the session, and raises once that is closed."""
        return cls(session)

    def __enter__(self) -> Self:
        self._native.check_open()
        defaults.change("scopes", (*defaults.state.scopes, defaults.Scope(None, self)))
        return self

    def __exit__(self, *error: object) -> None:
        defaults.change("scopes", defaults.state.scopes[:-1])
