"""How a run ended: the data behind the closing summary, `--json` and the exit code."""

import json
import signal
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias

from aioflow._platform import peak_host_memory
from aioflow.jobs.failure import Failure

__all__ = [
    "EXIT_FAILED",
    "EXIT_INVALID",
    "EXIT_TIMEOUT",
    "Json",
    "Outcome",
    "Status",
    "StopReason",
    "after_grace",
    "after_timeout",
    "stopped",
]

Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | float | bool | None"
Status: TypeAlias = Literal["ok", "failed", "invalid", "timeout", "interrupted"]
StopReason: TypeAlias = signal.Signals | Literal["timeout"]

EXIT_FAILED = 1
EXIT_INVALID = 2
EXIT_TIMEOUT = 124


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The fields are those of the JSON object, always present but for `restarts`."""

    status: Status
    result: Json = None
    exit_code: int
    error: Failure | None = None
    name: str | None = None
    ranks: int = 1
    seconds: float = 0.0
    device: str | None = None
    device_fallback: str | None = None  # why "auto" chose the CPU
    peak_host_memory: int = field(default_factory=peak_host_memory)  # bytes
    peak_gpu_memory: int | None = None  # bytes; None if no GPU was used
    restarts: int | None = None  # None, and left out, unless the job has `max_restarts`

    def to_json_line(self) -> str:
        """One line of strict JSON in ASCII, so that no locale or terminal can garble it."""
        record = self.to_record()
        if self.error is not None:
            del record["error"]["blames"]
        if self.restarts is None:
            del record["restarts"]
        return json.dumps(record, allow_nan=False)

    def to_record(self) -> dict[str, Any]:
        record = {item.name: getattr(self, item.name) for item in fields(self)}
        return record | {"error": self.error and dict(vars(self.error))}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        error: Any = record["error"] and Failure(**record["error"])
        return cls(**record | {"error": error})


def stopped(
    reason: StopReason, timeout: float | None, remark: str = "", traceback: str | None = None
) -> Outcome:
    """The outcome of a job that a signal or its timeout has stopped."""
    if reason == "timeout":
        message = f"the job ran past its timeout of {timeout:g}s{remark}"
        failure = Failure("Timeout", message, traceback)
        return Outcome(status="timeout", exit_code=EXIT_TIMEOUT, error=failure)
    failure = Failure(reason.name, f"the job was interrupted by {reason.name}{remark}", traceback)
    return Outcome(status="interrupted", exit_code=128 + reason, error=failure)


def after_grace(seconds: float) -> str:
    """Ends the message of a kill."""
    return f"after the grace period of {seconds:g}s; `grace` or --grace sets it"


def after_timeout(seconds: float, source: str) -> str:
    """The same where no grace period applies. `source` is where the limit comes from."""
    return f"after {seconds:g}s ({source}); set `grace` or --grace to allow more"
