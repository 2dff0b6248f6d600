"""The examples that step many streams at once: Whisper's beams, and the server's connections."""

import asyncio
import json
import re
import signal
import socket
import struct
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr

import hilt
import mel
import transcribe
import vad
import vad_server
from assets import fetch

EXAMPLES = Path(__file__).parents[1] / "examples"
RATE = vad.RATE
CLIP = slice(int(8.2 * RATE), int(10.9 * RATE))
# <|startoftranscript|> <|en|> <|transcribe|> <|notimestamps|>
PROMPT = [50258, 50259, 50359, 50363]


@pytest.fixture(scope="module")
def speech():
    return vad.read_audio(fetch("speech"))


@pytest.fixture(scope="module")
def whisper():
    return transcribe.Whisper()


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def transcribe_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["transcribe.py", *map(str, arguments)])
    transcribe.main()


def test_the_spectrogram_is_whispers(speech):
    # From WhisperFeatureExtractor in transformers 5.27, for the same ten seconds.
    expected = [
        [0.45322, -0.81523, -0.906, -0.91603],
        [0.59206, 0.1221, -0.40083, -0.91603],
        [0.34093, -0.21144, -0.48124, -0.91603],
        [-0.40314, -0.91603, -0.91603, -0.91603],
    ]
    features = mel.spectrogram(speech[8 * RATE : 18 * RATE])
    assert (features.shape, features.dtype) == ((1, 80, 3000), np.float32)
    np.testing.assert_allclose(features[0][np.ix_([0, 13, 40, 79], [0, 333, 999, 2999])], expected, atol=1e-4)
    assert features.mean() == pytest.approx(-0.691820, abs=1e-5)


def onnxruntime_search(samples, width, longest=448):
    """Return the best tokens and their log probability. The beams are the rows of one batch."""
    config = json.loads(fetch("whisper_generation").read_text())
    encoder, decoder = (
        onnxruntime.InferenceSession(fetch(f"whisper_{own}")) for own in ("encoder", "decoder")
    )
    (sound,) = encoder.run(["last_hidden_state"], {"input_features": mel.spectrogram(samples)})
    caches = {own.name: np.zeros((1, 6, 0, 64), "f") for own in decoder.get_inputs() if "past" in own.name}
    rows, totals, finished = [PROMPT], np.zeros(1), []
    while len(finished) < width and len(rows[0]) < longest:
        cached = rows != [PROMPT]
        changing = [name for name in caches if ".decoder." in name or not cached]
        feeds = {"input_ids": [row[-1:] for row in rows] if cached else rows, "use_cache_branch": [cached]}
        logits, *presents = decoder.run(
            ["logits", *(name.replace("past_key_values", "present") for name in changing)],
            feeds | caches | {"encoder_hidden_states": sound},
        )
        logits = logits[:, -1].astype(float)
        logits[:, config["suppress_tokens"] + config["begin_suppress_tokens"] * (not cached)] = -np.inf
        scores = totals[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        going = []
        for index in np.argsort(-scores, axis=None)[: 2 * width]:
            row, token = divmod(int(index), scores.shape[1])
            (finished if token == config["eos_token_id"] else going).append(
                ([*rows[row], token], scores[row, token])
            )
            if len(going) == width:
                break
        parents = [rows.index(row[:-1]) for row, _ in going]
        caches |= {name: present[parents] for name, present in zip(changing, presents, strict=True)}
        rows, totals = [row for row, _ in going], np.array([total for _, total in going])
    results = [(row[len(PROMPT) :], total) for row, total in (finished + going)[:width]]
    return max(results, key=lambda result: result[1] / len(result[0]))


@pytest.mark.parametrize("width", [1, 4])
def test_forked_beams_find_what_a_search_on_onnxruntime_does(whisper, speech, width):
    samples = speech[CLIP]
    expected, score = onnxruntime_search(samples, width)
    before = whisper.decoder.stats()
    found = whisper.decode(whisper.listen(samples), PROMPT, width)
    assert list(found.tokens) == expected
    assert found.score == pytest.approx(score, abs=1e-3)
    after = whisper.decoder.stats()
    assert after.live_handles == before.live_handles
    assert (after.batched_steps > before.batched_steps) == (width > 1)


def test_the_sound_never_leaves_its_handles(whisper, speech):
    before = whisper.encoder.stats(), whisper.decoder.stats()
    sound = whisper.listen(speech[CLIP])
    assert whisper.prompt(whisper.language(sound), "transcribe") == PROMPT
    whisper.decode(sound, PROMPT, 2)
    assert whisper.encoder.stats().bytes_to_host == before[0].bytes_to_host
    assert whisper.decoder.stats().bytes_to_device - before[1].bytes_to_device < 10_000 < sound.numpy().nbytes


def test_a_search_stops_at_the_models_greatest_length(whisper, speech, monkeypatch):
    monkeypatch.setitem(whisper.config, "max_length", 7)
    found = whisper.decode(whisper.listen(speech[CLIP]), PROMPT, 3)
    assert len(found.tokens) == 3
    assert list(found.tokens) == onnxruntime_search(speech[CLIP], 3, longest=7)[0]


def test_a_long_stereo_recording_at_another_rate_is_transcribed_to_its_end(tmp_path, speech):
    silence = np.zeros(40 * RATE, np.float32)
    mono = soxr.resample(np.concatenate([speech[CLIP], silence, speech[14 * RATE : 18 * RATE]]), RATE, 44100)
    soundfile.write(tmp_path / "long.wav", np.stack([0 * mono, mono], axis=1), 44100)
    first, second, _, summary = run("transcribe.py", tmp_path / "long.wav").splitlines()
    assert "I didn't know you were there" in first
    assert "originally from Chicago" in second
    assert float(first.split()[3]) < 5 < 42 < float(second.split()[0])
    assert "language en" in summary


@pytest.mark.parametrize("seed", range(20))
def test_passages_cover_the_speech_once_and_fit_whisper(seed):
    random = np.random.default_rng(seed)
    lengths = random.choice([2, 5, 20, 300, 924, 925, 926, 3000], 12)
    probabilities = np.concatenate(
        [
            random.uniform(*((0, 0.3) if index % 2 else (0.6, 1)), own)
            for index, own in enumerate(lengths, seed)
        ]
    )
    total = len(probabilities) * 512 - int(random.integers(512))
    passages = np.round(np.array(list(transcribe.passages(probabilities, total / RATE))) * RATE).astype(int)
    assert all(0 <= start < end <= min(start + 30 * RATE, total) for start, end in passages)
    assert all(before[1] <= after[0] for before, after in pairwise(passages))
    heard = np.zeros(total, bool)
    for start, end in passages:
        heard[start:end] = True
    for start, end in vad.segments(probabilities, total / RATE):
        assert heard[round(start * RATE) : round(end * RATE)].all()


@pytest.mark.parametrize("loudness", [0, 0.01])
def test_no_words_are_made_up_for_silence_or_hiss(tmp_path, monkeypatch, capsys, loudness):
    soundfile.write(tmp_path / "quiet.wav", np.random.default_rng(0).normal(0, loudness, 3 * RATE), RATE)
    transcribe_main(monkeypatch, tmp_path / "quiet.wav")
    assert capsys.readouterr().out == "No speech in quiet.wav.\n"


@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing", "No such file"), ("text", "not recognised"), ("empty", "no audio"), ("nan", "NaN")],
)
def test_a_bad_file_is_named_with_what_is_wrong(tmp_path, monkeypatch, name, reason):
    (tmp_path / "text.wav").write_text("This is no sound.")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), RATE, "FLOAT")
    with pytest.raises(SystemExit, match=f"{name}.wav: .*{reason}"):
        transcribe_main(monkeypatch, tmp_path / f"{name}.wav")


@pytest.mark.parametrize(
    ("option", "reason"), [("--language=elvish", "choose from af"), ("--beams=0", "from 1")]
)
def test_a_bad_option_is_refused(monkeypatch, capsys, option, reason):
    with pytest.raises(SystemExit):
        transcribe_main(monkeypatch, option)
    assert reason in capsys.readouterr().err


def pcm(samples):
    return (samples * 32768).astype("<i2").tobytes()


def lines_of(segments):
    return [line for start, end in segments for line in (f"start {start:.3f}", f"end {end:.3f}")]


def vad_lines(samples):
    """Return what vad.py finds, as the server would say it."""
    lines = lines_of(vad.segments(vad.detect(vad.frames(samples, RATE))[0], len(samples) / RATE))
    assert lines
    return lines


def with_server(clients):
    """Return the result of `clients(port)` and the server's counters. No task may have failed unseen."""

    async def serve(sess):
        asyncio.get_running_loop().set_exception_handler(lambda _, context: failures.append(context))
        async with asyncio.timeout(60), vad_server.listening(sess) as port:
            return await clients(port)

    failures = []
    with hilt.Session(hilt.load(fetch("silero_vad"))) as sess:
        result = asyncio.run(serve(sess))
        assert not failures
        return result, sess.stats()


@pytest.mark.parametrize("seed", range(20))
def test_turns_found_frame_by_frame_are_those_found_at_once(seed):
    random, turns = np.random.default_rng(seed), vad_server.Turns()
    probabilities = random.choice([0.1, 0.4, 0.9], 100).repeat(random.integers(1, 7, 100))
    counts = [512] * (len(probabilities) - 1) + [int(random.integers(1, 513))]
    lines = "".join(map(turns.hear, probabilities, counts)) + turns.finish()
    assert lines.splitlines() == lines_of(vad.segments(probabilities, sum(counts) / RATE))


def test_each_of_many_clients_is_told_what_vad_finds_in_its_own_sound(speech):
    sounds = [speech[20011 * index :][: 8 * RATE + 777 * index] for index in range(16)]
    answers, stats = with_server(
        lambda port: asyncio.gather(*(vad_server.call(port, pcm(own)) for own in sounds))
    )
    assert answers == [vad_lines(own) for own in sounds]
    assert stats.batched_steps > 0


def test_clients_that_stall_drop_or_send_scraps_affect_no_other(speech):
    samples = speech[6 * RATE : 12 * RATE]
    sound, expected = pcm(samples), vad_lines(samples)

    async def drop(port):
        reader, writer = await asyncio.open_connection(vad_server.HOST, port)
        writer.write(sound)
        await reader.readline()
        # With no lingering, closing resets the connection.
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()

    async def clients(port):
        reader, stalled = await asyncio.open_connection(vad_server.HOST, port)
        stalled.write(sound[: 2 * RATE * 3 + 1])
        early = await reader.readline()
        sounds = [sound, b"", sound[:1], sound[:512], sound + b"\1"]
        *answers, _ = await asyncio.gather(*(vad_server.call(port, own) for own in sounds), drop(port))
        stalled.write(sound[2 * RATE * 3 + 1 :])
        stalled.write_eof()
        answers.append((early + await reader.read()).decode().splitlines())
        stalled.close()
        return answers

    answers, _ = with_server(clients)
    assert answers == [expected, [], [], [], expected, expected]


def test_the_server_shows_itself(speech):
    output = run("vad_server.py", "--clients=4")
    assert output.splitlines()[0] == f"client   1: {', '.join(vad_lines(speech))}"
    assert "4 clients sent" in output


def test_the_server_names_its_port_and_stops_at_ctrl_c_with_a_client_connected(speech):
    command = [sys.executable, EXAMPLES / "vad_server.py", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.fullmatch(r"Listening on 127\.0\.0\.1:(\d+)\n", server.stdout.readline())[1])
            with (
                socket.create_connection(("127.0.0.1", port), timeout=60) as client,
                client.makefile() as lines,
            ):
                client.sendall(pcm(speech[CLIP]))
                assert lines.readline().strip() == vad_lines(speech[CLIP])[0]
                server.send_signal(signal.SIGINT)
                assert server.communicate(timeout=60) == ("", "")
            assert server.returncode == 0
        finally:
            server.kill()
