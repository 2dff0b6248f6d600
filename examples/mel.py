"""Whisper's input: the log-mel spectrogram of 30 seconds of sound at 16 kHz."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

RATE, SECONDS = 16000, 30
WINDOW, HOP, BANDS = 400, 160, 80


def spectrogram(samples: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return the features, [1, 80, 3000], of at most 30 seconds of mono samples, padded with silence."""
    centred = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), WINDOW // 2, mode="reflect")
    frames = sliding_window_view(centred, WINDOW)[::HOP][:-1]
    periodic_hann = np.hanning(WINDOW + 1)[:-1]
    power = np.abs(np.fft.rfft(frames * periodic_hann)) ** 2
    bels = np.log10(np.maximum(_filters() @ power.T, 1e-10))
    # Whisper was trained on a range of 80 dB, brought near that from -1 to 1.
    return np.asarray((np.maximum(bels, bels.max() - 8) + 4) / 4, np.float32)[None]


def _filters() -> NDArray[np.float64]:
    """Return triangles of equal area on Slaney's scale: linear up to 15 mels, or 1 kHz, then logarithmic."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, BANDS + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, np.exp(growth * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = sliding_window_view(corners, 3)
    return np.array([np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in triangles])
