"""One decorated function: its settings, its counters and its dispatchers."""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import Callable, Hashable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.runtime import (
    Callsite,
    change,
    get_options,
    hooks,
    locate,
    state,
    type_name,
)
from aioflow.serving.core.calls import Call
from aioflow.serving.core.settings import Settings
from aioflow.serving.core.stats import Counters, Stats

if TYPE_CHECKING:
    from aioflow.serving.core.dispatcher import Dispatcher

_services: dict[weakref.ref[Service], None] = {}  # unlike a weak set, it is copied in one step

# The id of a method's instance, and the callers' loop if the function runs there.
Address = tuple[int | None, asyncio.AbstractEventLoop | None]


class Definition(NamedTuple):
    """What was decorated."""

    function: Callable[..., Any]
    name: str
    origin: Callsite
    is_async: bool
    is_method: bool


class Service:
    """Guarded by the session's lock.

    Each instance of a method has a dispatcher, and for a function that runs on its callers' loop so
    has each loop. A dispatcher lasts only while it has calls, so it keeps neither alive.
    """

    def __init__(self, definition: Definition, settings: Settings) -> None:
        self.function, self.origin = definition.function, definition.origin
        self.name = definition.name if settings.name is None else settings.name
        self.settings = settings
        self.runs_on_callers_loop = definition.is_async and settings.stream is None
        self.dispatchers: dict[Address, Dispatcher[Any]] = {}
        self.counters = Counters()
        _services[weakref.ref(self, _services.pop)] = None

    def wrapper(self, *, is_method: bool) -> Callable[..., Any]:
        """The function that users call."""
        raise NotImplementedError

    def stats(self) -> Stats:
        """Its counts and histograms at this moment."""
        return self.counters.snapshot(self.name, self.settings.kind, *self._load())

    def configure(self, **limits: float | None) -> None:
        """Change limits, such as `max_size`. Requests that are running or admitted stay so."""
        caller = f"{self.name}.configure"
        self.settings.with_limits(caller, limits)  # so that it raises outside the lock

        def apply() -> None:
            self.settings = self.settings.with_limits(caller, limits)
            for dispatcher in list(self.dispatchers.values()):
                dispatcher.settings_changed()

        change(apply)

    def describe(self) -> dict[str, Any]:
        queued, running, _ = self._load()
        return {
            "name": self.name,
            "queued": queued,
            "running": running,
            **self.counters.describe(),
            "made_at": locate(self.origin),
        }

    def classify(self, call: Call) -> Address:
        """Give `call` its key and priority. Runs in its caller, who gets any exception."""
        if not state.started:
            get_options()
        settings = self.settings
        if settings.key is not None:
            call.key = self._hashable(settings.key(call.item))
        if settings.priority is not None:
            call.priority = self.number("priority", settings.priority(call.item))
        call.arrived = monotonic()
        loop = asyncio.get_running_loop() if self.runs_on_callers_loop else None
        return id(call.owner[0]) if call.owner else None, loop

    def number(self, option: str, value: Any) -> float:
        """What the user's `priority` or `cost` function gave, checked."""
        if not hasattr(value, "__float__"):
            raise TypeError(f"{self.name}: {option} must give a number, not {type_name(value)}")
        if math.isnan(number := float(value)):
            raise ValueError(f"{self.name}: {option} must give a number, not NaN")
        return number

    def _hashable(self, key: Any) -> Hashable:
        try:
            hash(key)
        except TypeError:
            raise TypeError(
                f"{self.name}: key must give something hashable, such as a tuple, "
                f"not {type_name(key)}"
            ) from None
        return key  # type: ignore[no-any-return]

    def _load(self) -> tuple[int, int, int]:
        loads = [each.load() for each in list(self.dispatchers.values())]
        queued, running, paused = map(sum, zip((0, 0, 0), *loads, strict=True))
        return queued, running, paused


def living() -> list[Service]:
    return [service for ref in list(_services) if (service := ref()) is not None]


def all_stats() -> list[Stats]:
    """The `stats()` of every batched and streaming function in this process, oldest first."""
    return [service.stats() for service in living()]


def _forget_parents_calls() -> None:
    for service in living():
        for dispatcher in service.dispatchers.values():
            dispatcher.disown()
        service.dispatchers, service.counters = {}, Counters()


hooks.activities["batchers"] = lambda: [service.describe() for service in living()]
hooks.forked.append(_forget_parents_calls)
