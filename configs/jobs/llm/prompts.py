"""Turns a conversation into tokens, with the model's own chat template."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2.sandbox
from model_folder import BadModel, Tokenizer, cause, read_json

# These tags mark the assistant's words for training, and change no text.
TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class BadConversation(ValueError):
    """The model's template does not take these messages."""


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        settings = read_json(folder / "special_tokens_map.json")
        settings |= read_json(folder / "tokenizer_config.json")
        special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }
        # A template is a program that came with the model, so it runs in a sandbox.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals |= {"raise_exception": refuse, "strftime_now": now, **special_tokens}
        try:
            self.template = sandbox.from_string(read_source(folder, settings))
        except (OSError, UnicodeError, KeyError, TypeError, jinja2.TemplateError) as error:
            raise BadModel(f"{folder}: its chat template is faulty: {cause(error)}") from None
        self.tokenizer = tokenizer

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self.template.render(messages=messages, tools=None, add_generation_prompt=True)
        except Exception as error:  # whatever the template's own code raises
            raise BadConversation(f"the model's chat template refuses this: {error}") from None
        # Unlike `encode`, this lets go of the GIL, so other requests go on meanwhile.
        (encoded,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        if not encoded.ids:
            raise BadConversation("the model's chat template makes an empty prompt of this")
        return encoded.ids


def read_source(folder: Path, settings: dict[str, Any]) -> str:
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if isinstance(source, list):  # several, by name
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not isinstance(source, str):
        raise BadModel(f"{folder}: the model has no chat template; choose an instruction-tuned one")
    return TRAINING_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)


def to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def refuse(reason: str) -> None:
    raise jinja2.TemplateError(reason)


def now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
