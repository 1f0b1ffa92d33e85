"""Finds a sentence model in a folder or on the Hugging Face Hub, and loads it."""

from pathlib import Path

from bert import Encoder
from model_folder import BadModel, Tokenizer, cause, find_folder, read_json, read_tokenizer

import aioflow as af

NEEDED = ["config.json", "model.safetensors", "tokenizer.json"]
OPTIONAL = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def find_model(name: str) -> Path:
    return find_folder(name, NEEDED, OPTIONAL)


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

    tokenizer = read_tokenizer(folder, len(encoder.words))
    trained_on = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    tokenizer.enable_truncation(min(len(encoder.positions), trained_on or len(encoder.positions)))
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
