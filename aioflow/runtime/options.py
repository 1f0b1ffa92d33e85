"""The session's options: defaults, then `AIOFLOW_*` variables, then `af.configure`.

Parsed by hand, as this runs before a program's first op. pydantic would add 80% to the time of
importing NumPy and asyncio. msgspec adds 6%, but reads neither `on`, `.5` nor `2GiB`.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from aioflow import _platform

_MIB = 1 << 20


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    """The options in force. Each is described in docs/options.md."""

    device: str
    cores: int
    max_threads: int
    stack_depth: int
    blocking: bool
    high_water: int
    max_pending: int
    high_water_bytes: int
    max_pending_bytes: int
    cache_bytes: int
    stall_timeout: float
    shutdown_timeout: float
    inspect: bool
    collective_timeout: float
    native: bool


def resolve(configured: Mapping[str, Any]) -> Options:
    """The options that follow from the machine, the environment and checked `configured` values."""
    chosen = {}
    for name, parse in _PARSERS.items():
        variable = f"AIOFLOW_{name.upper()}"
        if name in configured:
            chosen[name] = configured[name]
        elif text := os.environ.get(variable, "").strip():
            chosen[name] = _parsed(variable, parse, text)
    cores = chosen.get("cores") or _platform.usable_cores()
    memory = _platform.usable_memory()
    high_water_bytes = chosen.get("high_water_bytes") or min(256 * _MIB, memory // 16)
    defaults: dict[str, Any] = {
        "device": "cpu",
        "cores": cores,
        # A thread's loop holds about six file descriptors; 1,024 is a common limit.
        "max_threads": 128 + 2 * cores + 16 * _platform.gpu_count(),
        "stack_depth": 5,
        "blocking": False,
        "high_water": 4096,
        "max_pending": max(500_000, 2 * chosen.get("high_water", 0)),
        "high_water_bytes": high_water_bytes,
        "max_pending_bytes": max(memory // 4, 2 * high_water_bytes),
        "cache_bytes": min(512 * _MIB, memory // 16),
        "stall_timeout": 5.0,
        "shutdown_timeout": 5.0,
        "inspect": True,
        "collective_timeout": 600.0,
        "native": True,
    }
    return Options(**(defaults | chosen))


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` in their proper types, or an error that names the first bad one."""
    for name in values.keys() - _PARSERS.keys():
        import difflib  # only this message needs it

        nearest = difflib.get_close_matches(name, _PARSERS, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"options: {', '.join(_PARSERS)}"
        raise TypeError(f"configure: there is no option {name!r}; {hint}")
    return {
        name: _parsed(f"configure: {name}", _PARSERS[name], str(value).strip())
        for name, value in values.items()
    }


def _parsed(label: str, parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError as expected:
        raise ValueError(f"{label} must be {expected}, not {text!r}") from None


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise ValueError("a size such as 1000000, 500MB or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text) or float(text) > 1e9:
        raise ValueError("a number of seconds from 0 to 1e9")
    return float(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|auto|cuda(:[0-9]+)?", text):
        raise ValueError('"cpu", "cuda", "cuda:N" or "auto"')
    return text


_PARSERS: dict[str, Callable[[str], Any]] = {
    "device": _device,
    "cores": _at_least(1),
    "max_threads": _at_least(1),
    "stack_depth": _at_least(0),
    "blocking": _switch,
    "high_water": _at_least(1),
    "max_pending": _at_least(1),
    "high_water_bytes": _size,
    "max_pending_bytes": _size,
    "cache_bytes": _size,
    "stall_timeout": _seconds,
    "shutdown_timeout": _seconds,
    "inspect": _switch,
    "collective_timeout": _seconds,
    "native": _switch,
}
