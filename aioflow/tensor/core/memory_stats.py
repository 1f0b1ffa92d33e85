"""The large buffers that are alive and the lines that made them, for `aioflow inspect memory`."""

from __future__ import annotations

import weakref
from typing import Any, Final

from aioflow.runtime import Weight, capture_line

# Needs no lock: adding, discarding and copying are each one step.
_alive: Final[set[Any]] = set()
_forget: Final[Any] = _alive.discard


class Holding(Weight):
    """The weight of a tensor's buffer. It lives exactly as long as that does."""

    __slots__ = ("callsite", "device", "watch")

    def __init__(self, nbytes: int, device: Any) -> None:
        super().__init__(nbytes, False)
        self.device = device
        self.callsite = capture_line()
        self.watch: object = None  # tells the buffer when its last tensor has gone
        _alive.add(weakref.ref(self, _forget))


def allocated_holdings() -> list[Holding]:
    """Those that have their memory; a result gets it only when its op runs."""
    holdings = [reference() for reference in _alive.copy()]
    return [each for each in holdings if each is not None and each.nbytes]
