"""Threads for work that may wait without end.

A `ThreadPoolExecutor` would queue such work behind itself, be waited for at exit, and hang a forked child.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_MOST_IDLE = 4
_idle: list[SimpleQueue[Callable[[], None]]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(work: Callable[[], None]) -> None:
    """Does `work` at once, on an idle thread or a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="hilt-async", daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(inbox)
