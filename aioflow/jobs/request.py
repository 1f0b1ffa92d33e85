"""The arguments of `aioflow run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

__all__ = ["Request"]


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path
    overrides: Sequence[str] = ()  # each KEY=VALUE of --set
    options: Mapping[str, int | str | None] = field(default_factory=dict)  # flags, by config key
    trace: Path | None = None
