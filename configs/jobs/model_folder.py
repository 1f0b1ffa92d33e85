"""Finds a model's folder, here or on the Hugging Face Hub, and reads its small files."""

import json
import re
from pathlib import Path
from typing import Any

try:
    import huggingface_hub
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    raise SystemExit(f"this job needs {error.name}: install the `examples` extra") from None

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class BadModel(ValueError):
    """The message names the model and the cause."""


def find_folder(name: str, needed: list[str], optional: list[str]) -> Path:
    """`name` itself if it is a folder, or else a download of the files that match the patterns."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not HUB_NAME.fullmatch(name):
            raise BadModel(f"{name}: not a folder")
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=needed + optional))
        except Exception as error:  # the client's own, and those of whichever HTTP library it uses
            raise BadModel(
                f"{name}: not a folder, and its download failed: {cause(error)}"
            ) from None
    if missing := [each for each in needed if not any(map(Path.is_file, folder.glob(each)))]:
        raise BadModel(f"{name}: the model has no {' and no '.join(missing)}")
    return folder


def read_tokenizer(folder: Path, words: int) -> Tokenizer:
    """For a model with embeddings for this many words."""
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing more specific
        raise BadModel(f"{folder / 'tokenizer.json'}: {cause(error)}") from None
    if tokenizer.get_vocab_size() > words:
        raise BadModel(f"{folder}: the tokenizer has more words than the model")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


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
