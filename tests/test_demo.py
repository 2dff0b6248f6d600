"""The demo, run as a user runs it."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from numpy.typing import NDArray

import assets
import vad

Segments = list[tuple[float, float]]


def run_demo(*args: Path, **env: str) -> subprocess.CompletedProcess[str]:
    """Run the demo in a new process, with extra environment variables."""
    command = [sys.executable, vad.__file__, *map(str, args)]
    return subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, timeout=300, check=False
    )


def printed_segments(result: subprocess.CompletedProcess[str]) -> Segments:
    """Parse the segments out of a successful run."""
    assert result.returncode == 0, result.stderr
    return [(float(a), float(b)) for a, b in re.findall(r"([\d.]+) s to +([\d.]+) s", result.stdout)]


def overlap(first: Segments, second: Segments) -> float:
    """Return the time that both cover, over the time that either covers."""
    times = np.arange(0, max(end for _, end in first + second), 0.01)

    def covered(spans: Segments) -> NDArray[np.bool_]:
        return np.array([any(start <= time < end for start, end in spans) for time in times])

    a, b = covered(first), covered(second)
    return float((a & b).sum() / (a | b).sum())


def assert_refused(result: subprocess.CompletedProcess[str], *words: str) -> None:
    """Check for a failure with a one-line message that holds `words`."""
    assert result.returncode != 0
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    for word in words:
        assert word in message


@pytest.fixture(scope="module")
def default_run() -> subprocess.CompletedProcess[str]:
    """The demo on its own recording."""
    return run_demo()


def test_segments_match_pyannote_turns(default_run: subprocess.CompletedProcess[str]) -> None:
    """The speech found is the speech that the recording's publisher marked."""
    rows = [line.split() for line in assets.fetch("speech_turns").read_text().splitlines()]
    turns = [(float(row[3]), float(row[3]) + float(row[4])) for row in rows]
    # Calling the whole recording speech would score 0.75.
    assert overlap(printed_segments(default_run), turns) > 0.95


def test_timeline_and_speed_are_printed(default_run: subprocess.CompletedProcess[str]) -> None:
    """The timeline starts silent and ends in speech, as the recording does."""
    assert re.search(r"0 s \| +[ .:=#]+#\| 30\.0 s", default_run.stdout)
    assert re.search(r"938 steps, \d+ us each: \d+ times real time", default_run.stdout)


def test_stereo_44100_copy(default_run: subprocess.CompletedProcess[str], tmp_path: Path) -> None:
    """Another rate and channel count give about the same segments."""
    samples, rate = soundfile.read(assets.fetch("speech"))
    resampled = soxr.resample(samples, rate, 44100)
    # Each channel has half of the recording, so reading only one of them fails.
    left = np.arange(len(resampled)) < len(resampled) // 2
    stereo = 2 * np.stack([resampled * left, resampled * ~left], axis=1)
    soundfile.write(tmp_path / "stereo.wav", stereo, 44100, subtype="FLOAT")
    copy = printed_segments(run_demo(tmp_path / "stereo.wav"))
    assert overlap(copy, printed_segments(default_run)) > 0.98


@pytest.mark.parametrize("length", [1, 16000])
def test_silence_has_no_speech(length: int, tmp_path: Path) -> None:
    """Silence is not an error, even when it is shorter than a frame."""
    soundfile.write(tmp_path / "silence.wav", np.zeros(length), 16000)
    result = run_demo(tmp_path / "silence.wav")
    assert printed_segments(result) == []
    assert "No speech" in result.stdout


@pytest.mark.parametrize(
    ("create", "reason"),
    [
        pytest.param(lambda path: None, "No such file", id="missing"),
        pytest.param(Path.mkdir, "cannot read", id="folder"),
        pytest.param(Path.touch, "cannot read", id="zero-bytes"),
        pytest.param(lambda path: path.write_text("not a sound file"), "cannot read", id="text"),
        pytest.param(lambda path: soundfile.write(path, [], 44100), "no audio", id="no-samples"),
        pytest.param(lambda path: soundfile.write(path, [np.nan], 16000, "FLOAT"), "NaN", id="nan"),
        pytest.param(lambda path: soundfile.write(path, [3e4] * 99, 16000, "FLOAT"), "range", id="unscaled"),
    ],
)
def test_bad_file(create: Callable[[Path], object], reason: str, tmp_path: Path) -> None:
    """A file that cannot be used gets one line that names it and says why."""
    path = tmp_path / "bad.wav"
    create(path)
    assert_refused(run_demo(path), str(path), reason)


def test_damaged_cache_without_a_network(tmp_path: Path) -> None:
    """A damaged download is not used, and failing to replace it gets one line."""
    (tmp_path / "speech.wav").write_bytes(assets.fetch("speech").read_bytes()[:-2])
    result = run_demo(HILT_CACHE=str(tmp_path), PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path))
    assert_refused(result, "could not download", "pyannote.audio")


@pytest.mark.parametrize(("rate", "context", "hop"), [(16000, 64, 512), (8000, 32, 256)])
def test_frames(rate: int, context: int, hop: int) -> None:
    """Frames hold every sample once, after the end of the frame before."""
    samples = np.arange(1.0, 2 * hop + 2)
    frames = vad.frames(samples, rate)
    assert frames.shape == (3, 1, context + hop)
    assert frames.dtype == np.float32
    np.testing.assert_array_equal(frames[:, 0, context:].ravel(), np.pad(samples, (0, hop - 1)))
    np.testing.assert_array_equal(frames[1:, 0, :context], frames[:-1, 0, -context:])
    assert not frames[0, 0, :context].any()
