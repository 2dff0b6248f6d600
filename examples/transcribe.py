"""Transcribe a recording with Whisper tiny. The beams of the search are forks, stepped as one batch.

Whisper hears 30 seconds at a time, and makes up words for silence. So Silero VAD first finds the speech, and
the pauses at which to cut it.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from tokenizers import Tokenizer

import hilt
import mel
import vad
from assets import AssetError, fetch
from beam_search import Beam, Floats, Rules, search

# Speech starts softly, a little before it is detected, and ends so too.
MARGIN_SECONDS = 0.2
SHORTEST_REST_SECONDS = 2
MOST_BEAMS = 64


class Beams:
    """A stream for each beam. Each has its own cache of the text, and all share those of the sound."""

    def __init__(self, sess: hilt.Session, trunk: hilt.Stream) -> None:
        self.sess, self.streams = sess, [trunk]

    def step(self, beams: list[Beam]) -> list[Floats]:
        """Feed each beam's last token to a fork of its parent, and return the logits of the next."""
        feeds = {self.streams[beam.parent].fork(): {"input_ids": [beam.tokens[-1:]]} for beam in beams}
        self.streams = list(feeds)
        return list(self.sess.step_many(feeds).values())


class Whisper:
    """The encoder and the decoder, each in a session of its own."""

    def __init__(self, device: str = "cpu") -> None:
        self.config: dict[str, Any] = json.loads(fetch("whisper_generation").read_text())
        self.languages: dict[str, int] = {
            name.strip("<|>"): token for name, token in self.config["lang_to_id"].items()
        }
        self.tokenizer = Tokenizer.from_file(str(fetch("whisper_tokenizer"))).compile()
        self.encoder = hilt.Session(hilt.load(fetch("whisper_encoder")), device=device)
        self.decoder = hilt.Session(hilt.load(fetch("whisper_decoder")), device=device)
        graph = self.decoder.graph
        self.last_logits = graph.outputs["logits"][0, -1]
        self.caches = {
            name: name.replace("past_key_values", "present")
            for name in graph.inputs
            if name.startswith("past_key_values")
        }

    def listen(self, samples: Floats) -> hilt.TensorHandle:
        """Encode at most 30 seconds, and return the result as a handle of the decoder's."""
        encoded = self.encoder.run(
            hilt.keep("last_hidden_state"), {"input_features": mel.spectrogram(samples)}
        )
        return self.decoder.put(encoded)

    def language(self, sound: hilt.TensorHandle) -> str:
        """Return the code of the language that is likeliest to be spoken."""
        logits = self.decoder.run(
            self.last_logits, self._opening(sound, [self.config["decoder_start_token_id"]])
        )
        return max(self.languages, key=lambda code: logits[self.languages[code]])

    def prompt(self, language: str, task: str) -> list[int]:
        """Return the tokens that ask to "transcribe" or "translate" a language."""
        start, plain = self.config["decoder_start_token_id"], self.config["no_timestamps_token_id"]
        return [start, self.languages[language], self.config["task_to_id"][task], plain]

    def begin(self, sound: hilt.TensorHandle, prompt: list[int]) -> tuple[Floats, Beams]:
        """Read the prompt, and return the logits of the first token, and the only beam so far."""
        kept = {past: hilt.keep(present) for past, present in self.caches.items()}
        logits, caches = self.decoder.run((self.last_logits, kept), self._opening(sound, prompt))
        # Only the text's caches are state. The sound's are fed as they are, by handle, at every step.
        trunk = self.decoder.stream(
            self.last_logits,
            state={past: present for past, present in self.caches.items() if ".decoder." in past},
            initial=caches | {"encoder_hidden_states": sound, "use_cache_branch": [True]},
        )
        return logits, Beams(self.decoder, trunk)

    def decode(self, sound: hilt.TensorHandle, prompt: list[int], width: int) -> Beam:
        """Return the best that a search with `width` beams finds."""
        config = self.config
        rules = Rules(
            width, config["eos_token_id"], config["suppress_tokens"], config["begin_suppress_tokens"]
        )
        logits, beams = self.begin(sound, prompt)
        return search(logits, beams.step, rules, longest=config["max_length"] - len(prompt))

    def text(self, beam: Beam) -> str:
        """Return a beam's words. The tokens from the end's on are marks, not text."""
        words = [token for token in beam.tokens if token < self.config["eos_token_id"]]
        return str(self.tokenizer.decode(words)).strip()

    def _opening(self, sound: hilt.TensorHandle, tokens: list[int]) -> dict[str, Any]:
        """Return the feeds of a run that has no caches yet."""
        _, heads, _, size = self.decoder.graph.inputs[next(iter(self.caches))].shape
        assert heads is not None and size is not None
        empty = dict.fromkeys(self.caches, np.zeros((1, heads, 0, size), np.float32))
        return {"input_ids": [tokens], "encoder_hidden_states": sound, "use_cache_branch": [False], **empty}


def passages(probabilities: Floats, duration: float) -> Iterator[tuple[float, float]]:
    """Yield (start, end) times that cover the speech in Silero's frames, each pair at most 30 s apart."""
    longest = mel.SECONDS - 2 * MARGIN_SECONDS
    joined: list[tuple[float, float]] = []
    for start, end in vad.segments(probabilities, duration):
        if joined and end - joined[-1][0] <= longest:
            start, _ = joined.pop()
        while end - start > longest:
            # There is no pause, so cut where it is least like speech, and leave neither side a scrap.
            first = int((start + longest / 2) / vad.FRAME_SECONDS)
            last = int(min(start + longest, end - SHORTEST_REST_SECONDS) / vad.FRAME_SECONDS)
            cut = (first + int(probabilities[first:last].argmin())) * vad.FRAME_SECONDS
            joined.append((start, cut))
            start = cut
        joined.append((start, end))
    # No margin reaches into a neighbour's, or a word could be heard twice.
    borders = [0, *((before[1] + after[0]) / 2 for before, after in pairwise(joined)), duration]
    for (start, end), (earliest, latest) in zip(joined, pairwise(borders), strict=False):
        yield max(start - MARGIN_SECONDS, earliest), min(end + MARGIN_SECONDS, latest)


def read(path: Path) -> Floats:
    """Return a recording's samples, or end the program with what is wrong."""
    try:
        return vad.read_audio(path)
    except soundfile.LibsndfileError as error:
        sys.exit(f"error: cannot read {path}: {error.error_string}")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"error: cannot use {path}: {error}")


def main() -> None:
    """Print each passage's times and words as they are found, and then the speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", type=Path, help="a sound file (default: a sample conversation)")
    parser.add_argument("--language", help="its code, such as en or de (default: that of the first passage)")
    parser.add_argument("--translate", action="store_true", help="write English, whatever is spoken")
    parser.add_argument("--beams", type=int, default=4, help="1 is greedy (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="where to run Whisper, such as cuda or wgpu")
    arguments = parser.parse_args()
    if not 1 <= arguments.beams <= MOST_BEAMS:
        parser.error(f"--beams must be from 1 to {MOST_BEAMS}")
    path, language = arguments.wav or fetch("speech"), arguments.language
    samples = read(path)
    whisper = Whisper(arguments.device)
    if language is not None and language not in whisper.languages:
        parser.error(f"unknown language {language!r}; choose from {', '.join(whisper.languages)}")

    duration = len(samples) / vad.RATE
    probabilities, _ = vad.detect(vad.frames(samples, vad.RATE))
    spoken = list(passages(probabilities, duration))
    if not spoken:
        print(f"No speech in {path.name}.")
        return

    started = time.perf_counter()
    for start, end in spoken:
        sound = whisper.listen(samples[round(start * vad.RATE) : round(end * vad.RATE)])
        language = language or whisper.language(sound)
        prompt = whisper.prompt(language, "translate" if arguments.translate else "transcribe")
        text = whisper.text(whisper.decode(sound, prompt, arguments.beams))
        print(f"{start:7.2f} s to {end:7.2f} s  {text}", flush=True)
    seconds = time.perf_counter() - started
    print(f"\n{duration:.1f} s in language {language}: {duration / seconds:.1f} times real time")


if __name__ == "__main__":
    try:
        main()
    except (AssetError, hilt.errors.OpError) as failure:
        sys.exit(f"error: {failure}")
