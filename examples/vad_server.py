"""Find the speech in many connections at once. Each is one stream, and steps that wait together are batched.

A client sends raw sound: 16 kHz, mono, 16-bit little-endian. It gets a line such as `start 6.752` or
`end 7.232`, in seconds, as soon as that is certain. When it shuts its sending side, it gets the rest.
The server listens on 127.0.0.1 only. Without --serve, it shows itself with clients of its own.

ffmpeg -i talk.mp3 -f s16le -ar 16000 -ac 1 - | nc -N 127.0.0.1 PORT
"""

import argparse
import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

import numpy as np

import hilt
import vad
from assets import AssetError, fetch

HOST = "127.0.0.1"
PCM, FULL_SCALE = np.dtype("<i2"), 32768
CONTEXT, HOP = vad.CONTEXT_AND_HOP[vad.RATE]
BACKLOG = 1024


class Turns:
    """Finds what `vad.segments` does, a frame at a time. Each method returns the lines that are now due."""

    def __init__(self) -> None:
        self.samples, self.speaking, self.announced = 0, False, False
        self.start: float | None = None
        self.end = 0.0

    def hear(self, probability: float, samples: int) -> str:
        """Take the next frame, which holds some new `samples`."""
        before, now = self.samples / vad.RATE, (self.samples + samples) / vad.RATE
        self.samples += samples
        self.speaking = probability >= (vad.STOP_PROBABILITY if self.speaking else vad.START_PROBABILITY)
        if not self.speaking:
            return self.finish() if now - self.end >= vad.SHORTEST_PAUSE else ""
        self.start, self.end = before if self.start is None else self.start, now
        if self.announced or self.end - self.start < vad.SHORTEST_SPEECH:
            return ""
        self.announced = True
        return f"start {self.start:.3f}\n"

    def finish(self) -> str:
        """End the speech that is under way, if any is."""
        line = f"end {self.end:.3f}\n" if self.announced else ""
        self.start, self.announced = None, False
        return line


async def hops(reader: asyncio.StreamReader) -> AsyncIterator[vad.Floats]:
    """Yield a connection's samples, `HOP` at a time. The last may be fewer, and half a sample is dropped."""
    ended = False
    while not ended:
        try:
            data = await reader.readexactly(HOP * PCM.itemsize)
        except asyncio.IncompleteReadError as rest:
            data, ended = rest.partial, True
        if count := len(data) // PCM.itemsize:
            yield (np.frombuffer(data, PCM, count) / FULL_SCALE).astype(np.float32)


async def answer(stream: hilt.Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Serve one connection until it ends. Nothing here knows of the others, or of batches."""
    turns, frame = Turns(), np.zeros(CONTEXT + HOP, np.float32)
    with closing(writer), suppress(ConnectionError):
        async for hop in hops(reader):
            frame = np.concatenate([frame[-CONTEXT:], hop, np.zeros(HOP - len(hop), np.float32)])
            probability = await stream.step_async({"input": frame[None]})
            if line := turns.hear(probability.item(), len(hop)):
                writer.write(line.encode())
                await writer.drain()
        writer.write(turns.finish().encode())


@asynccontextmanager
async def listening(sess: hilt.Session, port: int = 0) -> AsyncIterator[int]:
    """Serve Silero's session for the length of the block, and give the port. 0 asks for a free one."""
    fresh = sess.stream(
        "output",
        state={"state": "stateN"},
        initial={"state": np.zeros(vad.STATE_SHAPE, np.float32), "sr": vad.RATE},
    )
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(answer(fresh.fork(), reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    server = await asyncio.start_server(accept, HOST, port, backlog=BACKLOG)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def call(port: int, sound: bytes) -> list[str]:
    """Be a client: send all of `sound`, and return the server's lines."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(sound)
        writer.write_eof()
        return (await reader.read()).decode().splitlines()


async def demonstrate(sess: hilt.Session, clients: int) -> None:
    """Have each client send the sample conversation from another point, and print what some are told."""
    samples = (vad.read_audio(fetch("speech")) * FULL_SCALE).astype(PCM)
    sounds = [samples[index * len(samples) // (2 * clients) :] for index in range(clients)]
    async with listening(sess) as port:
        started = time.perf_counter()
        answers = await asyncio.gather(*(call(port, sound.tobytes()) for sound in sounds))
        seconds = time.perf_counter() - started
    for index in range(0, clients, max(1, clients // 4)):
        print(f"client {index + 1:3}: {', '.join(answers[index])}")
    duration, steps = sum(map(len, sounds)) / vad.RATE, sum(-(-len(sound) // HOP) for sound in sounds)
    print(f"\n{clients} clients sent {duration:.0f} s of sound: {duration / seconds:.0f} times real time")
    print(f"{sess.stats().batched_steps} of {steps} steps ran in a batch")


async def serve(sess: hilt.Session, port: int) -> None:
    """Serve until interrupted."""
    async with listening(sess, port) as bound:
        print(f"Listening on {HOST}:{bound}", flush=True)
        await asyncio.Event().wait()


def main() -> None:
    """Serve, or demonstrate."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--serve", nargs="?", type=int, const=0, metavar="PORT", help="until Ctrl-C (default: on a free port)"
    )
    parser.add_argument("--clients", type=int, default=32, help="in the demonstration (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="where to run the model, such as cuda or wgpu")
    arguments = parser.parse_args()
    if arguments.clients < 1:
        parser.error("--clients must be at least 1")
    if not 0 <= (arguments.serve or 0) < 2**16:
        parser.error("PORT must be from 0 to 65535")
    with hilt.Session(hilt.load(fetch("silero_vad")), device=arguments.device) as sess:
        if arguments.serve is None:
            asyncio.run(demonstrate(sess, arguments.clients))
        else:
            with suppress(KeyboardInterrupt):
                asyncio.run(serve(sess, arguments.serve))


if __name__ == "__main__":
    try:
        main()
    except (AssetError, OSError, hilt.errors.OpError) as failure:
        sys.exit(f"error: {failure}")
