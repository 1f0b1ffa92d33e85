"""Lays a task's temporaries out in one block, reusing the space of those no longer needed."""

from __future__ import annotations

import bisect

from aioflow.graphs.ir import Slot

_ALIGNMENT = 256


class MemoryPlanner:
    """Gives each slot an offset, reusing the space of those that have been released."""

    def __init__(self) -> None:
        self.offsets: dict[Slot, int] = {}
        self.nbytes = 0
        self._free: list[tuple[int, int]] = []  # starts and ends, in order

    def place(self, slot: Slot, over: Slot | None = None) -> None:
        """With `over`, it takes over the space of that slot, which has the same size."""
        if over is not None:
            self.offsets[slot] = self.offsets[over]
            return
        size = _padded(slot)
        fitting = [
            (end - start, at) for at, (start, end) in enumerate(self._free) if end - start >= size
        ]
        if fitting:
            at = min(fitting)[1]
            start, end = self._free[at]
            self._free[at : at + 1] = [(start + size, end)] if start + size < end else []
        else:
            at_end = self._free and self._free[-1][1] == self.nbytes
            start = self._free.pop()[0] if at_end else self.nbytes
            self.nbytes = start + size
        self.offsets[slot] = start

    def release(self, slot: Slot) -> None:
        start, end = self.offsets[slot], self.offsets[slot] + _padded(slot)
        at = bisect.bisect(self._free, (start, end))
        if at < len(self._free) and self._free[at][0] == end:
            end = self._free.pop(at)[1]
        if at and self._free[at - 1][1] == start:
            at -= 1
            start = self._free.pop(at)[0]
        self._free.insert(at, (start, end))


def _padded(slot: Slot) -> int:
    return -(-max(slot.spec.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT
