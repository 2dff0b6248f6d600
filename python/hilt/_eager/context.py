"""Eager ops on a session's devices and resources."""

from __future__ import annotations

from typing import Self

from hilt._graph import defaults
from hilt._runtime.session import Session


class Context:
    """A block in which ops run at once, on a session's own devices, handles, variables and queues.

    Make one with `from_session`. It may be entered any number of times, from any thread.

    Example:
        ```python
        with hilt.Graph().as_default() as graph:
            count = hilt.Variable(0)

        sess = hilt.Session(graph)
        with hilt.Context.from_session(sess):
            count.assign(5)
        print(sess.run(count))  # 5
        ```
    """

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"expected a hilt.Session, but got {type(session).__name__}")
        self._session, self._native = session, session._context()
        self._native.check_open()

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """Returns a context for a session. Leaving the context does not close the session.

        Args:
            session: The session whose devices and resources eager ops will use.

        Raises:
            RuntimeError: The session is closed.
        """
        return cls(session)

    def __enter__(self) -> Self:
        self._native.check_open()
        defaults.push("scopes", defaults.Scope(None, self))
        return self

    def __exit__(self, *error: object) -> None:
        own = [scope for scope in defaults.state.scopes if scope.graph is None and scope.context is self]
        defaults.remove("scopes", own[-1] if own else None)

    def __repr__(self) -> str:
        return f"<hilt.Context of {self._session!r}>"
