"""Spreads streams evenly over workers, by snapshot."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from hilt.ray._link import Call, Lease, Link

MOST_NAMED = 20


def describe(keys: Iterable[Hashable]) -> str:
    """Names streams in a message."""
    names = [repr(key) for key in keys]
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return f"stream{'s' * (len(names) > 1)} {', '.join(names[:MOST_NAMED])}{more}"


def spread(
    streams: dict[Hashable, Lease], workers: list[Lease], count: int
) -> tuple[list[Lease], dict[Hashable, Lease]]:
    """Returns the `count` workers to keep, and copies of the streams that must move for even shares.

    A worker is given as its blank stream. Nothing is changed, and streams that are lost stay where they were.
    """
    held: dict[Link, list[Hashable]] = {worker.link: [] for worker in workers}
    for key, stream in streams.items():
        if stream.link in held or not stream.link.down:
            held.setdefault(stream.link, []).append(key)
    kept = sorted(workers, key=lambda worker: -len(held[worker.link]))[:count]
    share, extra = divmod(sum(map(len, held.values())), count)
    shares = {worker.link: share + (index < extra) for index, worker in enumerate(kept)}
    surplus = {link: keys[shares.get(link, 0) :] for link, keys in held.items()}
    moved: dict[Hashable, Lease] = {}
    for worker in kept:
        room = max(0, shares[worker.link] - len(held[worker.link]))
        for source, keys in surplus.items():
            if going := keys[:room]:
                moved |= _copy({key: streams[key] for key in going}, source, worker)
                del keys[:room]
                room -= len(going)
    return kept, moved


def _copy(streams: dict[Hashable, Lease], source: Link, worker: Lease) -> dict[Hashable, Lease]:
    with Call(source, describe(streams)) as call:
        snapshots = call.ask("export", [stream.id for stream in streams.values()])
    with Call(worker.link, "a worker that streams were moving to, so none was moved") as call:
        numbers = call.ask("adopt", worker.id, sent=[snapshots])
        return {key: Lease(worker.link, number) for key, number in zip(streams, numbers, strict=True)}
