"""What a stream's thread needs in order to drive a device that runs work later than its launch.

Such an instruction stays in the order, as `LAUNCHED`, until the device has completed it. So its
buffers stay alive and host work waits for it, while work on device streams may follow at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure
    from aioflow.runtime.core.node import Node


class Launcher(ABC):
    """One for each thread of a device stream. It may keep one more thread, to await the device."""

    def __init__(self) -> None:
        self.launches = 0
        # In launch order, each with its value of `launches`. Guarded by the session's lock.
        self.in_flight: dict[Node, int] = {}

    @abstractmethod
    def open(self) -> None:
        """Called on the thread before its first instruction."""

    @abstractmethod
    def close(self) -> None:
        """Called on the thread when it ends, with nothing in flight."""

    @abstractmethod
    def call(self, node: Node) -> Any:
        """`runtime.call`, after making the device wait for the launched predecessors."""

    @abstractmethod
    def explain(self, node: Node, error: BaseException) -> Failure | None:
        """The device's own failure, if `error` shows that the device has failed."""

    @abstractmethod
    def launched(self, node: Node) -> None:
        """Called under the lock once `node` is in flight."""

    @abstractmethod
    def hurry(self, node: Node | None = None) -> None:
        """Someone awaits `node`, or all in flight. Takes no lock and never blocks."""
