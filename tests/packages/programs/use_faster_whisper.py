"""Only the voice detector runs on onnxruntime."""

import soundfile
from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model


def results():
    audio, _ = soundfile.read("speech.wav", dtype="float32")
    yield "turns", get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=100, speech_pad_ms=30))
    yield "probabilities", get_vad_model()(audio[: len(audio) // 512 * 512])
