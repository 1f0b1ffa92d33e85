"""Where a task's temporaries lie, and the memory that a graph keeps for them between calls."""

from __future__ import annotations

import bisect
from typing import Any
from weakref import WeakKeyDictionary, ref

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.graphs.nodes import Slot
from aioflow.tensor import dtypes

_ALIGNMENT = 256


class Planner:
    """Gives each slot an offset, reusing the places of those that have been released."""

    def __init__(self) -> None:
        self.offsets: dict[Slot, int] = {}
        self.nbytes = 0
        self._free: list[tuple[int, int]] = []  # starts and ends, in order

    def place(self, slot: Slot, over: Slot | None = None) -> None:
        """With `over`, it takes the place of that slot, which has its size and is not released."""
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


class Workspace:
    """One block, used by one task at a time, and what each task has prepared on it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.nbytes = nbytes
        self.block = _aligned_bytes(device, nbytes)
        self._frames: Any = WeakKeyDictionary()  # by lowered task
        self._latest: Any = None  # a weak reference to one of those, which is quicker to ask
        self._latest_frame: list[Any] = []

    def frame_for(self, lowered: Any) -> list[Any]:
        """A new frame with the task's temporaries in this block."""
        if self._latest is None or self._latest() is not lowered:
            if lowered not in self._frames:
                self._frames[lowered] = lowered.new_frame(self.block)
            self._latest, self._latest_frame = ref(lowered), self._frames[lowered]
        return self._latest_frame.copy()


class Workspaces:
    """A graph's idle workspaces. Needs no lock: each step is one operation on a list or a dict."""

    def __init__(self) -> None:
        self._idle: dict[object, list[Workspace]] = {}
        self.closed = False  # calls that are still in flight then keep nothing

    def take(self, home: object, device: Device, nbytes: int) -> Workspace:
        """On a GPU `home` is the stream, whose order is what makes reuse safe."""
        try:
            workspace: Workspace | None = self._idle[home].pop()
            if workspace is not None and workspace.nbytes >= nbytes:
                return workspace
            workspace = None  # before a larger one is allocated
        except (KeyError, IndexError):
            pass
        return Workspace(device, nbytes)

    def give_back(self, home: object, workspace: Workspace) -> None:
        idle = self._idle.get(home)
        (self._idle.setdefault(home, []) if idle is None else idle).append(workspace)
        if self.closed:
            self.clear()

    def clear(self) -> None:
        self._idle = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for idle in list(self._idle.values()) for each in list(idle))


def _aligned_bytes(device: Device, nbytes: int) -> Array:
    """Vector instructions are slower across cache lines, and `malloc` takes no care of that."""
    if device is not CPU:
        return device._empty((nbytes,), dtypes.uint8)
    block = CPU._empty((nbytes + 64,), dtypes.uint8)
    return block[-block.ctypes.data % 64 :]


def _padded(slot: Slot) -> int:
    return -(-max(slot.spec.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT
