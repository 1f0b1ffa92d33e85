"""The options of `@af.batched` and `@af.streaming`, checked where they were written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from numbers import Integral, Real
from typing import Any

from aioflow.runtime import Stream, type_name

_SHARED_LIMITS = ("max_size", "max_queue", "max_cost", "promote_after")
_LIMITS = {
    "batched": (*_SHARED_LIMITS, "max_wait", "concurrency"),
    "streaming": (*_SHARED_LIMITS, "max_buffer"),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    kind: str  # the decorator's name
    name: str | None
    max_size: int
    max_queue: int | None
    priority: Callable[[Any], float] | None
    promote_after: float
    cost: Callable[[list[Any]], float] | None
    max_cost: float | None
    stream: Stream | None
    # Only for `batched`:
    max_wait: float = 0.0
    key: Callable[[Any], Hashable] | None = None
    pad_to: tuple[int, ...] | None = None  # rising
    retry: bool = False
    concurrency: int = 1
    # Only for `streaming`:
    max_buffer: int = 1
    on_leave: Callable[..., object] | None = None

    def padded(self, items: list[Any]) -> list[Any]:
        if self.pad_to is None:
            return items
        size = next((size for size in self.pad_to if size >= len(items)), self.max_size)
        return items + items[-1:] * (min(size, self.max_size) - len(items))

    def with_limits(self, caller: str, limits: dict[str, Any]) -> Settings:
        for option in limits:
            if option not in _LIMITS[self.kind]:
                raise TypeError(
                    f"{caller}: cannot change {option}, only {', '.join(_LIMITS[self.kind])}"
                )
        return _consistent(caller, dataclasses.replace(self, **_each_checked(caller, limits)))


def checked(kind: str, **options: Any) -> Settings:
    settings = _consistent(kind, Settings(kind, **_each_checked(kind, options)))
    if settings.pad_to and settings.pad_to[-1] > settings.max_size:
        raise ValueError(
            f"{kind}: pad_to has {settings.pad_to[-1]}, but max_size is {settings.max_size}"
        )
    return settings


def _each_checked(caller: str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        option: None
        if value is None and option in _OPTIONAL
        else _CHECKS[option](f"{caller}: {option}", value)
        for option, value in options.items()
    }


def _consistent(caller: str, settings: Settings) -> Settings:
    if (settings.cost is None) != (settings.max_cost is None):
        raise ValueError(f"{caller}: cost and max_cost go together; math.inf stands for no limit")
    return settings


def count(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{what} must be at least 1, not {value}")
    return int(value)


def _amount(wanted: str, what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be {wanted}, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{what} must be 0 or more, not {value!r}")
    return float(value)


def _function(takes: str, what: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{what} must be a function of {takes}, not {value!r}")
    return value


def _instance(kind: type, wanted: str, what: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be {wanted}, not {type_name(value)}")
    return value


def _sizes(what: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must list batch sizes, as in (1, 8, 32), not {value!r}")
    return tuple(sorted({count(f"{what}: each size", size) for size in value}))


_OPTIONAL = {"name", "max_queue", "priority", "cost", "max_cost", "stream"}
_OPTIONAL |= {"key", "pad_to", "on_leave"}
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": partial(_instance, str, "a string"),
    "max_size": count,
    "max_queue": count,
    "priority": partial(_function, "one item"),
    "promote_after": partial(_amount, "a number of seconds"),
    "cost": partial(_function, "a list of items"),
    "max_cost": partial(_amount, "a number"),
    "stream": partial(_instance, Stream, "an af.Stream"),
    "max_wait": partial(_amount, "a number of seconds"),
    "key": partial(_function, "one item"),
    "pad_to": _sizes,
    "retry": partial(_instance, bool, "True or False"),
    "concurrency": count,
    "max_buffer": count,
    "on_leave": partial(_function, "one request"),
}
