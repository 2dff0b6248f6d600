"""Steps and runs for asyncio.

Those of one kind form a line. What is in it when the event loop comes round becomes one batch, which another
thread runs, and what arrives meanwhile becomes the next. Only the caller's own task moves its stream, so a
task that is cancelled moves nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from hilt import _native
from hilt._runtime import spare_threads

_Loop = asyncio.AbstractEventLoop
# Not `loop.create_future`, which is a call in Python.
_Future: type[asyncio.Future[None]] = asyncio.Future
_Batch = dict["_native.Ticket", "asyncio.Future[None]"]

_lines: dict[tuple[_Loop, int], _Line] = {}
# The steps that wait for another call of their stream to end, in order.
_queued: dict[tuple[_Loop, _native.Stream], deque[asyncio.Event]] = {}


async def complete(work: _native.Stream | _native.Ticket, feed_dict: Any = None) -> Any:
    """Returns the fetches of a run, or of a stream's next step. It is one coroutine, as each costs 0.5 µs."""
    loop = asyncio.get_running_loop()
    if isinstance(work, _native.Ticket):
        ticket = work
    else:
        begun = None if _queued and (loop, work) in _queued else work._begin(feed_dict, None)
        ticket = await _begin_in_turn(loop, work, feed_dict) if begun is None else begun
    try:
        key = loop, ticket.kind
        line = _lines.get(key) or _Line(key, ticket)
        if len(line.waiting) == line.full_size:
            line.seal()
        batch = line.waiting
        batch[ticket] = ended = _Future(loop=loop)
        try:
            await ended
        except asyncio.CancelledError:
            ticket.abandon()
            # Its effects must not come after those of whatever the caller does next.
            if ticket.conduct[0] and not ticket.has_ended():
                batch[ticket] = ended = _Future(loop=loop)
                await ended
            raise
        return ticket.result()
    finally:
        ticket.release()


async def _begin_in_turn(loop: _Loop, stream: _native.Stream, feed_dict: Any) -> _native.Ticket:
    queue, may_try = _queued.setdefault((loop, stream), deque()), asyncio.Event()
    queue.append(may_try)
    try:
        while True:
            if queue[0] is may_try and (
                ticket := stream._begin(feed_dict, partial(_tell, loop, may_try.set))
            ):
                return ticket
            await may_try.wait()
            may_try.clear()
    finally:
        queue.remove(may_try)
        if queue:
            queue[0].set()
        else:
            del _queued[loop, stream]


def _tell(loop: _Loop, callback: Callable[[], object]) -> None:
    """Has `loop` make a call, from any thread, unless it is closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


def _wake(batch: _Batch) -> None:
    for ended in batch.values():
        if not ended.done():
            ended.set_result(None)


class _Line:
    """The steps or runs of one kind that wait in one event loop. It lasts for as long as there are some."""

    def __init__(self, key: tuple[_Loop, int], first: _native.Ticket) -> None:
        self._key, self._loop = key, key[0]
        _, self._blocks, self._loops = first.conduct
        self.waiting: _Batch = {}
        self.full_size = first.full_size
        # Batches that would gain nothing by more steps. The thread goes on to them while the loop is busy.
        self._sealed: deque[_Batch] = deque()
        # The last batch that was started here, if its thread is still at work.
        self._running: _Batch | None = None
        _lines[key] = self
        self._loop.call_soon(self._start)

    def seal(self) -> None:
        """Closes the batch that is waiting, and opens another."""
        self._sealed.append(self.waiting)
        self.waiting = {}

    def _start(self) -> None:
        if not self._sealed and not self.waiting:
            del _lines[self._key]
            return
        if not self._sealed:
            self.seal()
        self._running = batch = self._sealed.popleft()
        if _native.run_if_quick(list(batch)):
            _wake(batch)
            self._make_way(batch)
            return
        try:
            spare_threads.start(partial(self._work, batch))
        except RuntimeError as error:
            for ended in batch.values():
                if not ended.done():
                    ended.set_exception(error)
            self._make_way(batch)

    def _work(self, first: _Batch) -> None:
        try:
            self._run(first)
            while self._sealed and not self._loops:
                self._run(self._sealed.popleft())
        finally:
            _tell(self._loop, partial(self._make_way, first))
            if self._loop.is_closed():
                _lines.pop(self._key, None)

    def _run(self, batch: _Batch) -> None:
        report = partial(self._loop.call_soon_threadsafe, self._report, batch)
        try:
            _native.run_tickets(list(batch), None if self._blocks else report)
        finally:
            _tell(self._loop, partial(_wake, batch))

    def _report(self, batch: _Batch) -> None:
        """A long batch hands over what it has finished. If it may never end, the next does not wait."""
        for ticket, ended in batch.items():
            if ticket.has_ended() and not ended.done():
                ended.set_result(None)
        if self._loops:
            self._make_way(batch)

    def _make_way(self, batch: _Batch) -> None:
        if self._running is batch:
            self._running = None
            # After the tasks that were just woken, so that their next steps join those that wait.
            self._loop.call_soon(self._start)
