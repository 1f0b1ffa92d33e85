"""Loads a chat model from a folder that the transformers library wrote, or from the Hub."""

from pathlib import Path
from typing import Any

from model_folder import BadModel, cause, find_folder, read_json, read_tokenizer
from pydantic import ValidationError

import aioflow as af
from llm.config import Config
from llm.llama import Llama
from llm.prompts import ChatTemplate
from llm.protocol import describe

NEEDED = ["config.json", "tokenizer.json", "model*.safetensors"]
OPTIONAL = [
    "chat_template.jinja",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def find_model(name: str) -> Path:
    read_config(find_folder(name, ["config.json"], []))  # to refuse it before a long download
    return find_folder(name, NEEDED, OPTIONAL)


def read_config(folder: Path) -> Config:
    settings = read_json(folder / "config.json")
    if (ends := read_json(folder / "generation_config.json").get("eos_token_id")) is not None:
        settings["eos_token_id"] = ends
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise BadModel(f"{folder}: cannot run this model: {describe(error)}") from None


async def load_model(folder: Path, dtype: Any) -> tuple[ChatTemplate, Llama]:
    config = read_config(folder)
    template = ChatTemplate(folder, read_tokenizer(folder, config.vocab_size))
    try:
        model = Llama(config, await af.load(folder, widen=False), dtype)
    except KeyError as error:
        raise BadModel(f"{folder}: the model lacks {error}") from None
    except (OSError, ValueError) as error:
        raise BadModel(f"cannot load the model: {cause(error)}") from None
    await af.session().areset()  # waits for the weights, and frees the buffers that they came in
    return template, model
