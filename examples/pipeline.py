"""A thread feeds a graph through one queue, and eager code takes the graph's results from another."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hilt
from hilt.errors import OutOfRangeError

FRAMES, SAMPLES, BATCH = 10, 400, 4


def produce(sess: hilt.Session, frames: hilt.FIFOQueue) -> None:
    """Enqueue frames of a tone that grows louder, waiting whenever the queue is full."""
    tone = np.sin(np.linspace(0, 20 * np.pi, SAMPLES, endpoint=False, dtype=np.float32))
    with hilt.Context.from_session(sess):
        try:
            for volume in range(1, FRAMES + 1):
                frames.enqueue(volume * tone)
        finally:
            frames.close()


def work(sess: hilt.Session, step: hilt.Operation, finish: hilt.Operation) -> None:
    """Run `step` until its queue is closed and empty, and then `finish`."""
    try:
        with contextlib.suppress(OutOfRangeError):
            while True:
                sess.run(step)
    finally:
        sess.run(finish)


def main() -> None:
    """Print the level of each frame as it comes out of the graph."""
    with hilt.Graph().as_default() as graph:
        frames = hilt.FIFOQueue(BATCH, hilt.float32, shapes=[SAMPLES])
        levels = hilt.FIFOQueue(BATCH, hilt.float32, shapes=[])
        batch = frames.dequeue_up_to(BATCH)
        step = levels.enqueue_many(hilt.sqrt(hilt.reduce_mean(batch * batch, axis=1)))
        finish = levels.close()

    # The session closes first, which wakes the threads if an error or Ctrl-C has left them waiting.
    with ThreadPoolExecutor() as pool, hilt.Session(graph) as sess:
        threads = [pool.submit(produce, sess, frames), pool.submit(work, sess, step, finish)]
        # In this block ops run at once, on the session's own queues.
        with hilt.Context.from_session(sess), contextlib.suppress(OutOfRangeError):
            while True:
                level = levels.dequeue().numpy()
                print(f"{level:5.2f} {'#' * round(4 * level)}")
        for thread in threads:
            thread.result()


if __name__ == "__main__":
    main()
