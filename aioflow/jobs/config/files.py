"""Reads a config or a hostfile as text, in any encoding that YAML 1.2 allows."""

import io
import json
from pathlib import Path

from aioflow.jobs.config.errors import ConfigError, Location

__all__ = ["MAX_SIZE", "read_text"]

MAX_SIZE = 1 << 20


def read_text(path: Path, what: str = "config") -> str:
    """The text, with no byte-order mark and with every line ending as a newline."""
    location = Location(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SIZE + 1)
    except IsADirectoryError:
        example = path / ("config.yaml" if what == "config" else what)
        raise ConfigError(location, f"this is a folder; name a file, such as {example}") from None
    except OSError as error:
        raise ConfigError(location, f"cannot read the {what}: {error.strerror}") from None
    if len(data) > MAX_SIZE:
        raise ConfigError(
            location, f"the {what} is larger than 1 MiB; keep data in a file of its own"
        )
    try:
        # JSON and YAML tell UTF-8, UTF-16 and UTF-32 apart by the same rule.
        return io.StringIO(data.decode(json.detect_encoding(data)), None).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        cause = f"this is not {error.encoding.upper()} text (byte {error.object[error.start]:#04x})"
        raise ConfigError(Location(str(path), line), f"{cause}; save it as UTF-8") from None
