"""The arguments of `aioflow run`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

__all__ = ["Request", "is_script"]


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path | None  # the config, if there is one
    entry: str | None = None  # with no config: a script as it was typed, or "-m module"
    argv: Sequence[str] | None = None  # the script's arguments, in place of the config's
    overrides: Sequence[str] = ()  # each KEY=VALUE of --set
    options: Mapping[str, int | str | None] = field(default_factory=dict)  # flags, by config key
    trace: Path | None = None


def is_script(name: str) -> bool:
    """Whether a file is Python and not a config, by its suffix or its `#!` line."""
    if not name.endswith(".py") and os.path.isfile(name):  # a pipe can be read only once
        with contextlib.suppress(OSError), open(name, "rb") as file:
            first = file.readline(4096)
            return first.startswith(b"#!") and b"python" in first and b"aioflow_cli" not in first
    return name.endswith(".py")
