"""The closing summary of a run."""

import json

from rich.text import Text

from aioflow.jobs.outcome import Outcome
from aioflow.jobs.text import printable

__all__ = ["summary"]

_STATUS_STYLES = {"ok": "bold green", "failed": "bold red"}
_LONGEST_RESULT = 2000


def summary(outcome: Outcome) -> Text:
    device = outcome.device
    if outcome.device_fallback:
        device = f"{device} ({outcome.device_fallback})"
    memory = f"{outcome.peak_host_memory / 2**20:,.0f} MiB host peak"
    if outcome.peak_gpu_memory is not None:
        memory += f", {outcome.peak_gpu_memory / 2**20:,.0f} MiB GPU peak"
    if outcome.ranks > 1:
        memory += " (the largest rank's)"
    rows = {
        "job": outcome.name,
        "status": outcome.status,
        "ranks": _ranks(outcome) if outcome.ranks > 1 else None,
        "restarts": str(outcome.restarts) if outcome.restarts else None,
        "time": _duration(outcome.seconds),
        "device": device,
        "result": None if outcome.result is None else _result(outcome.result),
        "memory": memory,
    }
    text = Text()
    for label, value in rows.items():
        if value is not None:
            style = _STATUS_STYLES.get(value, "bold yellow") if label == "status" else ""
            text.append(f"\n{label:<7} ", style="dim")
            text.append(printable(value, one_line=True), style=style)
    return text


def _ranks(outcome: Outcome) -> str:
    if outcome.error is None or outcome.error.rank is None:
        return str(outcome.ranks)
    return f"{outcome.ranks}; rank {outcome.error.rank} failed: {outcome.error.headline()}"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m {seconds}s" if hours else f"{minutes}m {seconds}s"


def _result(result: object) -> str:
    text = json.dumps(result, ensure_ascii=False)
    if len(text) > _LONGEST_RESULT:
        return f"{text[:_LONGEST_RESULT]}... (--json gives all of it)"
    return text
