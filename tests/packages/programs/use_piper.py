"""The voice draws noise. Its samples are compared with that scaled to zero, and otherwise only its manner."""

import numpy as np
from piper import PiperVoice, SynthesisConfig

TEXT = "A tensor stays where it was computed. Nothing is copied, unless you ask for it."


def results():
    voice = PiperVoice.load("voice.onnx")

    def speak(**scales):
        chunks = voice.synthesize(TEXT, SynthesisConfig(normalize_audio=False, **scales))
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    plain = speak(noise_scale=0, noise_w_scale=0)
    yield "samples without noise", plain
    first, second = speak(), speak()
    yield "noise differs each time", not np.array_equal(first, second)
    yield "noise keeps the length", bool(2 / 3 < len(first) / len(plain) < 3 / 2)
    yield "noise keeps the loudness", bool(1 / 2 < first.std() / plain.std() < 2)
