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
        if not self._blocks:
            # A loop may close before its line has seen that it is empty.
            for other in [other for other in list(_lines) if other[0].is_closed()]:
                _lines.pop(other, None)
        _lines[key] = self
        self._loop.call_soon(self._start)

    def seal(self) -> None:
        """Closes the batch that is waiting, and opens another."""
        self._sealed.append(self.waiting)
        self.waiting = {}

    def _next_sealed(self) -> _Batch | None:
        # The loop and the thread both take from them.
        with contextlib.suppress(IndexError):
            return self._sealed.popleft()
        return None

    def _start(self) -> None:
        if self._running is not None:
            return
        batch = self._next_sealed() if self._sealed else None
        if batch is None:
            batch, self.waiting = self.waiting, {}
        if not batch:
            if _lines.get(self._key) is self:
                del _lines[self._key]
            return
        try:
            if _native.run_if_quick(list(batch)):
                _wake(batch)
                self._loop.call_soon(self._start)
                return
        except BaseException:
            # Ctrl-C, after which the loop may be run again. What has been done is not done twice.
            self._sealed.appendleft(batch)
            self._loop.call_soon(self._start)
            raise
        self._running = batch
        try:
            spare_threads.start(partial(self._work, batch))
        except RuntimeError as error:
            for ended in batch.values():
                if not ended.done():
                    ended.set_exception(error)
            self._make_way(batch)

    def _work(self, first: _Batch) -> None:
        try:
            self._run(first, first)
            while self._running is first and not self._loops and (batch := self._next_sealed()):
                self._run(batch, first)
        finally:
            _tell(self._loop, partial(self._make_way, first))
            if self._loop.is_closed():
                _lines.pop(self._key, None)

    def _run(self, batch: _Batch, first: _Batch) -> None:
        report = partial(self._loop.call_soon_threadsafe, self._report, batch, first)
        try:
            _native.run_tickets(list(batch), self._check_open if self._blocks else report)
        finally:
            _tell(self._loop, partial(_wake, batch))

    def _check_open(self) -> None:
        if self._loop.is_closed():
            raise RuntimeError("the event loop is closed")

    def _report(self, batch: _Batch, first: _Batch) -> None:
        """A long batch hands over what it has finished. The next waits only for runs that go on together."""
        finished = {ticket: ended for ticket, ended in batch.items() if ticket.has_ended()}
        _wake(finished)
        if self._loops or finished or len(batch) == 1:
            self._make_way(first)

    def _make_way(self, batch: _Batch) -> None:
        if self._running is batch:
            self._running = None
            # After the tasks that were just woken, so that their next steps join those that wait.
            self._loop.call_soon(self._start)
