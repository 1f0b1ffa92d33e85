"""The blocks of memory that a graph keeps between calls for its tasks' temporaries."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.tensor import dtypes


class Workspace:
    """One block, used by one task at a time, and each task's frame of views into it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.nbytes = nbytes
        self.block = _aligned_bytes(device, nbytes)
        self._frames: Any = WeakKeyDictionary()  # by lowered task
        self._latest: Any = None  # a weak reference to the last task, which saves a look-up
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

    def take(self, key: object, device: Device, nbytes: int) -> Workspace:
        """On a GPU `key` is the stream: only its order makes it safe to reuse a block at once."""
        try:
            workspace: Workspace | None = self._idle[key].pop()
            if workspace is not None and workspace.nbytes >= nbytes:
                return workspace
            workspace = None  # free it before a larger one is allocated
        except (KeyError, IndexError):
            pass
        return Workspace(device, nbytes)

    def give_back(self, key: object, workspace: Workspace) -> None:
        idle = self._idle.get(key)
        (self._idle.setdefault(key, []) if idle is None else idle).append(workspace)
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
