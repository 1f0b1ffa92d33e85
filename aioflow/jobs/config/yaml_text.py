"""From a config file's bytes to its text, in any encoding that YAML 1.2 allows."""

import codecs
from pathlib import Path

from aioflow.jobs.config.errors import ConfigError, Place

__all__ = ["MAX_SIZE", "read_text"]

MAX_SIZE = 1 << 20


def read_text(path: Path, what: str = "config") -> str:
    place = Place(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SIZE + 1)
    except IsADirectoryError:
        example = path / ("config.yaml" if what == "config" else what)
        raise ConfigError(place, f"this is a folder; name a file, such as {example}") from None
    except OSError as error:
        raise ConfigError(place, f"cannot read the {what}: {error.strerror}") from None
    if len(data) > MAX_SIZE:
        raise ConfigError(place, f"the {what} is larger than 1 MiB; keep data in a file of its own")

    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        cause = f"this is not {encoding} text (byte {data[error.start]:#04x}); save it as UTF-8"
        raise ConfigError(Place(str(path), line), cause) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    """Without a byte-order mark, the zero bytes of the first character tell."""
    if data.startswith((codecs.BOM_UTF32_BE, b"\0\0\0")):
        return "UTF-32-BE"
    if data.startswith(codecs.BOM_UTF32_LE) or data[1:4] == b"\0\0\0":
        return "UTF-32-LE"
    if data.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "UTF-16-BE"
    if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0":
        return "UTF-16-LE"
    return "UTF-8"
