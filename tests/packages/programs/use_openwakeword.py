"""The recording has no wake word, so the features and the voice detector say more than the scores."""

import numpy as np
import soundfile
from openwakeword.model import Model


def results():
    audio, _ = soundfile.read("speech.wav", dtype="int16")
    model = Model(vad_threshold=0.5)
    frames = model.predict_clip(audio, padding=0)
    yield "words", list(frames[-1])
    yield "scores", np.array([[frame[word] for word in frames[-1]] for frame in frames])
    yield "features", model.preprocessor.get_features(100)
    yield "speech", np.array(model.vad.prediction_buffer)
