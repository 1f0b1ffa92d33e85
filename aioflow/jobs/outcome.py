"""How a run ended: the data behind the closing summary, `--json` and the exit code."""

import contextlib
import json
import resource
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal, TypeAlias

from aioflow.jobs.failure import Failure
from aioflow.jobs.results import Json

__all__ = ["EXIT_FAILED", "EXIT_INVALID", "EXIT_TIMEOUT", "Outcome", "Status"]

Status: TypeAlias = Literal["ok", "failed", "invalid", "timeout", "interrupted"]

EXIT_FAILED = 1
EXIT_INVALID = 2
EXIT_TIMEOUT = 124


def _peak_host_memory() -> int:
    # Linux's ru_maxrss survives exec, so it can be the peak of whatever started this process.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The fields are those of the JSON object, all of them always present."""

    status: Status
    result: Json = None
    exit_code: int
    error: Failure | None = None
    name: str | None = None
    seconds: float = 0.0
    device: str | None = None
    device_fallback: str | None = None  # why "auto" chose the CPU
    peak_host_memory: int = field(default_factory=_peak_host_memory)  # bytes
    peak_gpu_memory: int | None = None  # bytes; None if no GPU was used

    def to_json_line(self) -> str:
        """One line of strict JSON in ASCII, so that no locale or terminal can garble it."""
        record = {item.name: getattr(self, item.name) for item in fields(self)}
        record["error"] = self.error and vars(self.error)
        return json.dumps(record, allow_nan=False)
