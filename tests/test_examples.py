"""The examples that need no download, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny_decoder
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import chat
import hub
from assets import fetch

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_digits_are_learnt_saved_and_reloaded(tmp_path):
    output = run("digits.py", tmp_path / "digits.safetensors")
    trained, new, reloaded = map(float, re.findall(r"([\d.]+)%", output))
    assert new < 30
    assert reloaded == trained > 94
    shapes = {name: value.shape for name, value in load_file(tmp_path / "digits.safetensors").items()}
    assert shapes == {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}


def test_the_pipeline_gives_every_level_in_order():
    levels = [line.split()[0] for line in run("pipeline.py").splitlines()]
    assert levels == [f"{volume / 2**0.5:.2f}" for volume in range(1, 11)]


def save_decoder(folder, model):
    """Write a model, and a tokenizer whose words are the tokens' numbers."""
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    vocabulary = model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def greedy(folder, prompt, count=30, cache_dtype=np.float32):
    """Return onnxruntime's continuation, reading all the tokens afresh for each."""
    oracle, tokens = onnxruntime.InferenceSession(folder / "model.onnx"), list(prompt)
    empty = {name: value.astype(cache_dtype) for name, value in tiny_decoder.EMPTY.items()}
    for _ in range(count):
        feeds = (
            tiny_decoder.feeds(0, tokens) | empty | {"attention_mask": np.ones((1, len(tokens)), np.int64)}
        )
        logits = oracle.run(["logits"], {own.name: feeds[own.name] for own in oracle.get_inputs()})[0]
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate(model, *options):
    """Return the tokens that generate.py prints for "3 14 15", on which its greedy forks must agree."""
    lines = run("generate.py", model, "3 14 15", "--temperature=0", *options).splitlines()
    assert lines == lines[:1] * 3
    return [int(word) for word in lines[0].strip("'").split()]


def test_greedy_forks_continue_a_prompt_as_onnxruntime_does(tmp_path):
    save_decoder(tmp_path, tiny_decoder.model())
    assert generate(tmp_path) == [3, 14, 15, *greedy(tmp_path, [3, 14, 15])]
    assert len(set(run("generate.py", tmp_path, "3 14 15", "--temperature=5").splitlines())) == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_fused_file_continues_a_prompt_with_a_tokenizer_from_elsewhere(tmp_path, dtype):
    save_decoder(tmp_path, tiny_decoder.fused(dtype))
    expected = greedy(tmp_path, [3, 14, 15], 12, dtype)
    assert len(set(expected)) > 6
    (tmp_path / "apart").mkdir()
    file = (tmp_path / "model.onnx").rename(tmp_path / "apart/fused.onnx")
    assert generate(file, "--tokenizer", tmp_path, "--tokens=12") == [3, 14, 15, *expected]


def test_four_bit_weights_change_a_continuation_sooner_than_eight(tmp_path):
    save_decoder(tmp_path, tiny_decoder.fused(np.float32))
    exact = np.array([3, 14, 15, *greedy(tmp_path, [3, 14, 15])])
    eight, four = (
        np.cumprod(generate(tmp_path, "--weights", own) == exact).sum() for own in ("int8", "int4")
    )
    assert eight > four


@pytest.mark.parametrize("layout", ["one file", "named templates", "a file for each"])
def test_a_chat_template_frames_the_prompt_and_the_reply_stops_at_its_end(tmp_path, layout):
    save_decoder(tmp_path, tiny_decoder.model())
    reply = greedy(tmp_path, [7, 1, 3, 14, 15, 2])
    end = list(dict.fromkeys(reply))[4]
    template = """{{ bos_token }} {% for message in messages %}{{ {'user': 1}[message.role] }}
        {{ message.content }} {% endfor %}{% if add_generation_prompt %}2{% endif %}"""
    config = {"bos_token": {"content": "7"}, "eos_token": str(end), "chat_template": template}
    if layout == "named templates":
        config["chat_template"] = [
            {"name": "default", "template": template},
            {"name": "tools", "template": "9"},
        ]
    if layout == "a file for each":
        config = {"bos_token": "7", "eos_token": None}
        (tmp_path / "chat_template.jinja").write_text(template)
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, end]}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert generate(tmp_path) == reply[: reply.index(end)]
    assert generate(tmp_path, "--raw") == [3, 14, 15, *greedy(tmp_path, [3, 14, 15])]


@pytest.mark.parametrize(
    ("template", "reason"),
    [("{{ raise_exception('no system message') }}", "no system message"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_chat_template_that_fails_ends_the_program_with_its_reason(tmp_path, template, reason):
    save_decoder(tmp_path, tiny_decoder.model())
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(SystemExit, match=reason):
        chat.turn(tmp_path, hub.tokenizer(str(tmp_path)), "3")


def test_a_search_finds_a_meaning_without_its_words(tmp_path):
    (tmp_path / "model.onnx").symlink_to(fetch("minilm"))
    (tmp_path / "tokenizer.json").symlink_to(fetch("minilm_tokenizer"))
    (tmp_path / "lines").write_text(
        "Interest rates rose again.\nA puppy chews my shoes.\n\nBoil the pasta.\n"
    )
    assert (
        run("search.py", tmp_path / "lines", "young dog", "--model", tmp_path)
        .splitlines()[0]
        .endswith("shoes.")
    )
