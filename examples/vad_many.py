"""Find the speech in many recordings at once, each a stream in a pool of Ray actors on this machine."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import soundfile

import hilt
import vad
from assets import AssetError, fetch
from local_ray import local_ray

SAMPLES = 8


def detect(recordings: dict[str, vad.Floats], workers: int) -> tuple[dict[str, vad.Floats], float]:
    """Return the probability of speech in each recording's frames, and the seconds that the steps took."""
    from hilt.ray import StreamPool  # loads Ray, which must come after `local_ray`

    waiting = {name: vad.frames(samples, vad.RATE) for name, samples in recordings.items()}
    found: dict[str, list[vad.Floats]] = {name: [] for name in recordings}
    initial = {"state": np.zeros(vad.STATE_SHAPE, np.float32), "sr": vad.RATE}
    with StreamPool(fetch("silero_vad"), "output", {"state": "stateN"}, initial, workers=workers) as pool:
        started = time.perf_counter()
        while waiting:
            # One frame of every recording, as live calls would bring them, in one call to each worker.
            feeds = {name: {"input": frames[len(found[name])]} for name, frames in waiting.items()}
            for name, probability in pool.step_many(feeds).items():
                found[name].append(probability)
                if len(found[name]) == len(waiting[name]):
                    pool.close(name)
                    del waiting[name]
        seconds = time.perf_counter() - started
    return {name: np.ravel(probabilities) for name, probabilities in found.items()}, seconds


def read_all(paths: list[Path]) -> dict[str, vad.Floats]:
    """Read the files, or without any, cut pieces of different lengths from a sample conversation."""
    if not paths:
        sample = vad.read_audio(fetch("speech"))
        return {f"sample from {2 * n:2} s": sample[2 * n * vad.RATE :] for n in range(SAMPLES)}
    recordings = {}
    for path in paths:
        try:
            recordings[str(path)] = vad.read_audio(path)
        except soundfile.LibsndfileError as error:
            sys.exit(f"error: cannot read {path}: {error.error_string}")
        except (OSError, ValueError) as error:
            sys.exit(f"error: cannot read {path}: {error}")
    return recordings


def main() -> None:
    """Print the speech segments of each recording, and the speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wavs", nargs="*", type=Path, help="sound files (default: pieces of a conversation)")
    parser.add_argument("--workers", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_args()
    recordings = read_all(arguments.wavs)

    # On a cluster, call `ray.init(address="auto")` instead.
    with local_ray():
        found, seconds = detect(recordings, arguments.workers)

    for name, probabilities in found.items():
        speech = vad.segments(probabilities, len(recordings[name]) / vad.RATE)
        print(f"{name}: {', '.join(f'{start:.2f} to {end:.2f} s' for start, end in speech) or 'no speech'}")
    steps = sum(map(len, found.values()))
    print(f"\n{steps} frames of {len(found)} recordings, {steps / seconds:.0f} a second")


if __name__ == "__main__":
    try:
        main()
    except (AssetError, hilt.errors.OpError) as failure:
        sys.exit(f"error: {failure}")
