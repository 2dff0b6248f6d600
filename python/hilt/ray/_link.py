"""The caller's end of one actor: its calls, and the freeing of what the caller no longer refers to."""

from __future__ import annotations

import collections
import contextlib
import itertools
import pickle
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import ray
from ray import exceptions

from hilt.errors import CancelledError, DeadlineExceededError, UnavailableError, _mistyped
from hilt.ray._actor import HiltActor
from hilt.ray._wire import BLOCK, Failure, dumps

SWEEP_SECONDS = 0.2
# A call made while Ray shuts down would start a new Ray. This is the lock that `ray.shutdown` holds.
_RAY_STAYS_UP = getattr(ray._private.worker, "_connect_or_shutdown_lock", contextlib.nullcontext())


class Unpicklable:
    """Belongs to the process that made it, which alone knows what the actor may free."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a remote {type(self).__name__} cannot be pickled or copied; a snapshot can")


class Lease:
    """Keeps one tensor or one state of a stream alive in its actor."""

    __slots__ = ("__weakref__", "id", "link")

    def __init__(self, link: Link, number: int) -> None:
        self.link, self.id = link, number
        # The callback is no Python code, so it takes no lock and cannot swallow a Ctrl-C as `__del__` can.
        claim = _Claim(self, link.dropped.append)
        claim.id = number
        link.claims[number] = claim


class _Claim(weakref.ref[Lease]):
    __slots__ = ("id",)
    id: int


class _Abandoned(NamedTuple):
    id: range


class Link:
    """Owns an actor, which ends on `close` or with the last reference to this."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._job = _job()
        if self._job is None:
            raise RuntimeError("Ray is not running: call ray.init() before using hilt.ray")
        actor: Any = ray.remote(HiltActor).options(**options).remote()
        self.actor, self.name = actor, f"actor {options.get('name') or actor._actor_id.hex()}"
        self.claims: dict[Any, _Claim] = {}
        self.dropped: list[Any] = []
        # The replies that nobody waits for any more, each with the time at which to cancel its call.
        self.unwanted: collections.deque[tuple[float, Any]] = collections.deque()
        # Why it was closed; why its last call got no answer; and whether Ray has said that none will.
        self.closed: str | None = None
        self.down: str | None = None
        self.dead = False
        self._blocks = itertools.count(0, BLOCK)
        self._sending = threading.RLock()
        threading.Thread(target=_sweep, args=(weakref.ref(self),), name="hilt.ray", daemon=True).start()

    @property
    def load(self) -> int:
        """About how many things the caller holds in the actor."""
        return len(self.claims) - len(self.dropped)

    def has_ray(self) -> bool:
        """Whether the Ray that started the actor still runs. If not, the actor is dead."""
        if _job() == self._job:
            return True
        self.down, self.dead = "Ray was shut down", True
        return False

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(self.closed)

    def send(self, call: Call, method: str, arguments: tuple[Any, ...], sent: Sequence[Any]) -> None:
        """Submits a call, with all that was dropped before it. The actor takes calls in this order."""
        with self._sending:
            call.first, call.dropped = next(self._blocks), self.dropped[:]
            numbers = [entry.id for entry in call.dropped]
            try:
                message = dumps((numbers, call.first, method, arguments))
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                raise _mistyped(f"a value cannot be sent to an actor: {error}") from None
            remote = self.actor.call.remote
            call.reply = remote(message, list(sent)) if sent else remote(message)
            for number in numbers:
                self.claims.pop(number, None)
            del self.dropped[: len(numbers)]

    def answers(self) -> bool:
        """Whether the actor is there now."""
        try:
            with Call(self, "") as call:
                call.ask("ping")
        except UnavailableError:
            return False
        return True

    def close(self, reason: str = "the session is closed") -> None:
        if not self.closed:
            self.closed = reason
            with _RAY_STAYS_UP:
                if self.has_ray():
                    ray.kill(self.actor)

    def sweep(self) -> None:
        """Cancels unwanted calls, and frees what was dropped if no call has come by to take it along."""
        with _RAY_STAYS_UP, contextlib.suppress(UnavailableError, RuntimeError):
            while self.unwanted and self.unwanted[0][0] < time.monotonic() and self.has_ray():
                ray.cancel(self.unwanted.popleft()[1])
            if self.dropped and not self.down:
                Call(self, "").send("ping")


def _job() -> tuple[str, str] | None:
    """Tells this connection to Ray from any earlier one."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _sweep(reference: weakref.ref[Link]) -> None:
    while (link := reference()) and not (link.closed or link.dead):
        link.sweep()
        del link
        time.sleep(SWEEP_SECONDS)


class Call:
    """One call, about `subject`. If its `with` block fails, it is cancelled and what it made is freed."""

    __slots__ = ("dropped", "first", "link", "position", "reply", "subject")

    def __init__(self, link: Link, subject: object) -> None:
        self.link, self.subject = link, subject
        self.first: int | None = None
        self.dropped: list[Any] = []
        self.reply: Any = None
        self.position: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        link = self.link
        if kind is None or self.first is None or link.closed or link.dead:
            return
        # A call that never ran has freed nothing, and to free twice does no harm.
        link.dropped += [*self.dropped, _Abandoned(range(self.first, self.first + BLOCK))]
        if self.reply is not None:
            # Not at once: to cancel a call that Ray has yet to send leaves a gap that stalls all later ones.
            link.unwanted.append((time.monotonic() + SWEEP_SECONDS, self.reply))
        # Left to the next call, these would come back if that failed too, and pile up.
        link.sweep()

    def ask(self, method: str, *arguments: Any, sent: Sequence[Any] = ()) -> Any:
        self.send(method, *arguments, sent=sent)
        return self.wait()

    def send(self, method: str, *arguments: Any, sent: Sequence[Any] = ()) -> None:
        link = self.link
        link.check_open()
        self._check_ray()
        if link.dead:
            raise self._lost()
        try:
            link.send(self, method, arguments, sent)
        except Exception:
            if link.has_ray():
                raise
            raise self._lost() from None

    def wait(self, timeout: float | None = None) -> Any:
        link = self.link
        self._check_ray()
        try:
            reply: Any = ray.get(self.reply, timeout=timeout)
        except exceptions.GetTimeoutError:
            raise DeadlineExceededError(None, None, f"the run timed out waiting for {link.name}") from None
        except exceptions.RayError as error:
            if link.closed:
                raise CancelledError(None, None, f"the call was cancelled: {link.closed}") from None
            link.down = f"Ray reports {type(error).__name__}"
            link.dead = link.dead or isinstance(error, exceptions.ActorDiedError)
            raise self._lost() from error
        self.reply = None
        if not link.dead:
            link.down = None
        result = reply[0] if type(reply) is list else pickle.loads(reply)
        if type(result) is Failure:
            self.position = result.position
            raise pickle.loads(result.error)
        return result

    def _check_ray(self) -> None:
        if not (ray.is_initialized() or self.link.has_ray()):
            raise self._lost()

    def _lost(self) -> UnavailableError:
        return lost(str(self.subject), [self.link])


def lost(subject: str, links: Sequence[Link]) -> UnavailableError:
    """Returns the error for something whose actors do not answer."""
    reasons = "; ".join(f"{link.name} is gone or out of reach ({link.down})" for link in links)
    return UnavailableError(None, None, f"lost {subject}: {reasons}")
