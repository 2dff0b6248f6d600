"""Put a message in the words that a chat model was trained on, by the template beside its tokenizer."""

import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import CompiledTokenizer

FILES = ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"]


class Turn(NamedTuple):
    """The tokens that ask for a reply, and those that end one."""

    prompt: list[int]
    ends: set[int]


def turn(folder: Path, tokenizer: CompiledTokenizer, message: str) -> Turn | None:
    """Return a user's `message` as a turn, or None if the folder has no chat template."""
    config, file = _settings(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.is_file() else config.get("chat_template")
    if isinstance(template, list):
        template = {own["name"]: own["template"] for own in template}.get("default")
    if not template:
        return None
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    text = _render(template, messages=[{"role": "user", "content": message}], **special)
    listed = _settings(folder / "generation_config.json").get("eos_token_id")
    ends = [
        tokenizer.token_to_id(special.get("eos_token", "")),
        *(listed if isinstance(listed, list) else [listed]),
    ]
    # The template writes the special tokens itself.
    return Turn(
        tokenizer.encode(text, add_special_tokens=False).ids, {end for end in ends if end is not None}
    )


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8"))) if path.is_file() else {}
    except ValueError as error:
        sys.exit(f"error: cannot read {path}: {error}")


def _render(template: str, **variables: object) -> str:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: str) -> None:
        raise TemplateError(reason)

    # A template is downloaded code, so it runs in a sandbox, with the settings that `transformers` gives it.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    variables |= {"add_generation_prompt": True, "raise_exception": refuse, "strftime_now": time.strftime}
    try:
        return sandbox.from_string(template).render(variables)
    except TemplateError as error:
        sys.exit(f"error: the chat template failed: {error}; --raw does without it")
