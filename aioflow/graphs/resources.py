"""The streams and memory that one graph owns. They go when this object does."""

from __future__ import annotations

from aioflow.devices import CPU, Device
from aioflow.graphs.memory import Workspaces
from aioflow.runtime import threads
from aioflow.runtime.context import entered_stream
from aioflow.runtime.lane import Lane, coroutine_lane
from aioflow.runtime.ledger import ledger
from aioflow.runtime.origin import Origin
from aioflow.runtime.stream import Stream

GPU_STREAMS = 4


class _OwnStream(Stream):
    """On the CPU it is a pool, which takes a further thread when a second task is ready."""

    __slots__ = ()

    def __init__(self, device: Device, name: str, origin: Origin) -> None:
        self.device, self.name = device, name
        pool = coroutine_lane if device is CPU else None
        self._lane = Lane(name, origin, coroutines=pool, new_launcher=device._new_launcher)
        self._lane.owner = "graph"


class Resources:
    def __init__(self, name: str, origin: Origin) -> None:
        self.workspaces = Workspaces()
        self.microseconds = 0.0  # an estimate of what its calls have spent in NumPy
        self._name, self._origin = name, origin
        self._streams: dict[tuple[str, int], _OwnStream] = {}

    def lane(self, device: Device, branch: int) -> Lane:
        entered = entered_stream.get()
        if entered is not None and entered.stream.device is device:
            return entered.stream._open_lane()
        key = device.name, 0 if device is CPU else branch % GPU_STREAMS
        stream = self._streams.get(key)
        if stream is None:
            name = self._name if device is CPU else f"{self._name}-{device}-{key[1]}"
            stream = self._streams.setdefault(key, _OwnStream(device, name, self._origin))
        # However many graphs are alive, half of the threads are left for other uses.
        if not stream._lane.workers and 2 * threads.count() >= ledger.options.max_threads:
            return device._lane
        return stream._lane

    @property
    def threads(self) -> int:
        return sum(len(each._lane.workers) for each in list(self._streams.values()))

    def close(self) -> None:
        for stream in list(self._streams.values()):
            stream.close()
        self.workspaces.closed = True
        self.workspaces.clear()
