"""Find the speech in a recording, by stepping Silero VAD over it one frame at a time."""

import argparse
import io
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

import hilt
from assets import AssetError, fetch

Floats = NDArray[np.float32]

RATE = 16000
# At each sample rate, a frame is the last few samples of the frame before and then a hop of new ones.
CONTEXT_AND_HOP = {16000: (64, 512), 8000: (32, 256)}
FRAME_SECONDS = CONTEXT_AND_HOP[RATE][1] / RATE
STATE_SHAPE = (2, 1, 128)
# Float files may overshoot full scale a little. Far beyond it the model's answers mean nothing.
LOUDEST = 8

# Silero's own defaults. Speech is harder to start than to continue, so that it does not flicker.
START_PROBABILITY, STOP_PROBABILITY = 0.5, 0.35
SHORTEST_PAUSE, SHORTEST_SPEECH = 0.1, 0.25


def detect(audio_frames: Floats, device: str = "cpu") -> tuple[Floats, float]:
    """Return the probability of speech in each frame, and the seconds that the steps took."""
    with hilt.Session(hilt.load(fetch("silero_vad")), device=device) as sess:
        # Each step's `stateN` is the next step's `state`. It stays behind a handle and is never copied out.
        stream = sess.stream(
            "output",
            state={"state": "stateN"},
            initial={"state": np.zeros(STATE_SHAPE, np.float32), "sr": RATE},
        )
        started = time.perf_counter()
        probabilities = [stream.step({"input": frame}) for frame in audio_frames]
        seconds = time.perf_counter() - started
    return np.ravel(probabilities), seconds


def read_audio(path: Path) -> Floats:
    """Read a sound file as samples at `RATE`, with its channels averaged."""
    channels, rate = soundfile.read(io.BytesIO(path.read_bytes()), dtype="float32", always_2d=True)
    samples: Floats = soxr.resample(channels.mean(axis=1), rate, RATE)
    if samples.size == 0:
        raise ValueError("it holds no audio")
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or infinite samples")
    if np.abs(samples).max() > LOUDEST:
        raise ValueError("its samples are far outside the range from -1 to 1")
    return samples


def frames(samples: NDArray[np.floating], rate: int) -> Floats:
    """Cut mono samples into the model's inputs, [n_frames, 1, context + hop], padding with silence."""
    context, hop = CONTEXT_AND_HOP[rate]
    padded = np.pad(samples.astype(np.float32), (context, -len(samples) % hop))
    starts = np.arange(0, len(samples), hop)
    return np.take(padded, starts[:, None, None] + np.arange(context + hop))


def segments(probabilities: Floats, duration: float) -> list[tuple[float, float]]:
    """Turn the frames' probabilities into (start, end) times of speech, in seconds."""
    found: list[tuple[float, float]] = []
    speaking = False
    for index, probability in enumerate(probabilities):
        speaking = probability >= (STOP_PROBABILITY if speaking else START_PROBABILITY)
        if speaking:
            start, end = index * FRAME_SECONDS, min((index + 1) * FRAME_SECONDS, duration)
            if found and start - found[-1][1] < SHORTEST_PAUSE:
                start, _ = found.pop()
            found.append((start, end))
    return [(start, end) for start, end in found if end - start >= SHORTEST_SPEECH]


def timeline(probabilities: Floats, width: int = 60, levels: str = " .:=#") -> str:
    """Draw the probability of speech over time, as one line of text."""
    columns = np.array_split(probabilities, min(width, len(probabilities)))
    return "".join(levels[round(column.mean() * (len(levels) - 1))] for column in columns)


def main() -> None:
    """Print the speech segments of a recording, a timeline and the speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", type=Path, help="a sound file (default: a sample conversation)")
    parser.add_argument("--device", default="cpu", help="where to run the model, such as cuda or wgpu")
    arguments = parser.parse_args()
    path = arguments.wav or fetch("speech")
    try:
        samples = read_audio(path)
    except soundfile.LibsndfileError as error:
        sys.exit(f"error: cannot read {path}: {error.error_string}")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"error: cannot use {path}: {error}")

    probabilities, seconds = detect(frames(samples, RATE), arguments.device)

    duration, steps = len(samples) / RATE, len(probabilities)
    speech = segments(probabilities, duration)
    print(f"Speech in {path.name}:" if speech else f"No speech in {path.name}.")
    for start, end in speech:
        print(f"  {start:7.2f} s to {end:7.2f} s")
    print(f"\n0 s |{timeline(probabilities)}| {duration:.1f} s\n")
    print(f"{steps} steps, {seconds / steps * 1e6:.0f} us each: {duration / seconds:.0f} times real time")


if __name__ == "__main__":
    try:
        main()
    except (AssetError, hilt.errors.OpError) as failure:
        sys.exit(f"error: {failure}")
