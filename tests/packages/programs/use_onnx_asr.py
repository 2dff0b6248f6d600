"""Whisper's encoder and cache go through IO binding. The resampler and Silero are run plainly."""

import onnx_asr
import soundfile


def results():
    audio, rate = soundfile.read("speech.wav", dtype="float32")
    whisper = onnx_asr.load_model("whisper", "whisper")
    yield "text", whisper.recognize(audio)
    yield (
        "text at 8 kHz",
        whisper.recognize(audio[10 * rate : 15 * rate : 2], sample_rate=8000, language="en"),
    )
    turns = whisper.with_vad(onnx_asr.load_vad("silero", "silero")).recognize(
        audio[: 9 * rate], language="en"
    )
    yield "turns", [(turn.start, turn.end, turn.text) for turn in turns]
