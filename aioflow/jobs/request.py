"""What the command line asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

__all__ = ["Request"]


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path
    overrides: Sequence[str] = ()
    options: Mapping[str, int | str | None] = field(default_factory=dict)  # by key of the config
    trace: Path | None = None
