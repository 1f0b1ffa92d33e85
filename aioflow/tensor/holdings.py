"""The large buffers that are alive and the lines that made them, for `aioflow inspect memory`."""

from __future__ import annotations

import weakref

from aioflow.devices.interface import Device
from aioflow.runtime import origin
from aioflow.runtime.resource import Weight

# Needs no lock: adding, discarding and copying are each one step.
_alive: set[weakref.ref[Holding]] = set()
_forget = _alive.discard


class Holding(Weight):
    """The weight of a tensor's buffer. It lives exactly as long as that does."""

    __slots__ = ("__weakref__", "device", "origin")

    def __init__(self, nbytes: int, device: Device) -> None:
        super().__init__(nbytes, orphaned=False)
        self.device = device
        self.origin = origin.capture_outside(3)
        _alive.add(weakref.ref(self, _forget))


def allocated() -> list[Holding]:
    """Those that have their memory; a result gets it only when its op runs."""
    holdings = [reference() for reference in _alive.copy()]
    return [each for each in holdings if each is not None and each.nbytes]
