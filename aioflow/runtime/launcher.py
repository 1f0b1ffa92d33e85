"""What a stream's thread needs in order to drive a device that runs work later than its launch.

Such an instruction stays in the order, as `LAUNCHED`, until the device has completed it. So its
buffers stay alive and host work waits for it, while work on device streams may follow at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.instruction import Instruction


class Launcher(ABC):
    """One for each thread of a device stream. It may keep one more thread, to await the device."""

    def __init__(self) -> None:
        self.launches = 0
        # In launch order, each with its value of `launches`. Guarded by the ledger's lock.
        self.in_flight: dict[Instruction[Any], int] = {}

    @abstractmethod
    def open(self) -> None:
        """Called on the thread before its first instruction."""

    @abstractmethod
    def close(self) -> None:
        """Called on the thread when it ends, with nothing in flight."""

    @abstractmethod
    def call(self, instruction: Instruction[Any]) -> tuple[Any, Failure | None]:
        """`execution.call`, after making the device wait for the launched predecessors."""

    @abstractmethod
    def explain(self, instruction: Instruction[Any], error: BaseException) -> Failure | None:
        """The device's own failure, if `error` shows that the device has failed."""

    @abstractmethod
    def launched(self, instruction: Instruction[Any]) -> None:
        """Called under the lock once `instruction` is in flight."""

    @abstractmethod
    def hurry(self, instruction: Instruction[Any] | None = None) -> None:
        """Someone awaits `instruction`, or all in flight. Takes no lock and never blocks."""
