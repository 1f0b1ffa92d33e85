"""Finds a sentence model in a folder or on the Hugging Face Hub, and loads it."""

import json
import re
from pathlib import Path
from typing import Any

from bert import Encoder

import aioflow as af

try:
    import huggingface_hub
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    raise SystemExit(f"embedding needs {error.name}: install the `examples` extra") from None

NEEDED = ["config.json", "model.safetensors", "tokenizer.json"]
OPTIONAL = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class BadModel(ValueError):
    """The message names the model and the cause."""


def find_model(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not HUB_NAME.fullmatch(name):
            raise BadModel(f"{name}: not a folder")
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=NEEDED + OPTIONAL))
        except Exception as error:  # the client's own, and those of whichever HTTP library it uses
            raise BadModel(
                f"{name}: not a folder, and its download failed: {cause(error)}"
            ) from None
    if missing := [each for each in NEEDED if not (folder / each).is_file()]:
        raise BadModel(f"{name}: the model has no {' and no '.join(missing)}")
    return folder


async def load_model(folder: Path) -> tuple[Tokenizer, Encoder]:
    config = read_json(folder / "config.json")
    for key, value in SUPPORTED.items():
        if config.get(key, value) != value:
            raise BadModel(f"{folder}: its {key} is {config[key]!r}; only {value!r} is supported")
    mean_pooling = pools_by_mean(folder)
    try:
        weights = await af.load(folder / "model.safetensors")
        named = {name.removeprefix("bert."): each for name, each in weights.items()}
        encoder = Encoder(config, named, mean_pooling=mean_pooling)
    except KeyError as error:
        raise BadModel(f"{folder}: the model lacks {error}") from None
    except (OSError, ValueError) as error:
        raise BadModel(f"cannot load the model: {cause(error)}") from None

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing more specific
        raise BadModel(f"{folder / 'tokenizer.json'}: {cause(error)}") from None
    if tokenizer.get_vocab_size() > len(encoder.words):
        raise BadModel(f"{folder}: the tokenizer has more words than the model")
    trained_on = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    tokenizer.enable_truncation(min(len(encoder.positions), trained_on or len(encoder.positions)))
    tokenizer.no_padding()
    return tokenizer, encoder


def pools_by_mean(folder: Path) -> bool:
    """The other supported way is to take the first token."""
    for module in read_json(folder / "modules.json", list):
        if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
            raise BadModel(f"{folder}: its {module['type']} module is not supported")
    pooling = read_json(folder / "1_Pooling/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    modes = [each for each in modes if each != "include_prompt"] or [pooling.get("pooling_mode")]
    if modes not in ([None], ["mean"], ["mean_tokens"], ["cls"], ["cls_token"]):
        raise BadModel(f"{folder}: pooling by {' and '.join(map(str, modes))} is not supported")
    return modes not in (["cls"], ["cls_token"])


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else kind()
    except (OSError, ValueError) as error:
        raise BadModel(f"{path}: {cause(error)}") from None
    if not isinstance(value, kind):
        raise BadModel(f"{path}: expected a JSON {'list' if kind is list else 'object'}")
    return value


def cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
