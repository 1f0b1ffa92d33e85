"""The handle through which users name a thread for their work."""

from __future__ import annotations

import itertools
from typing import Any, Self

from aioflow.runtime import origin
from aioflow.runtime.context import EnteredStream, enclosing_instruction, entered_stream
from aioflow.runtime.errors import ClosedError
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import change, holding_lock, hooks, ledger

_numbers = itertools.count(1)
_CLOSE_PATIENCE = 2.0


class Stream:
    """One thread running one uvloop loop, started on first use.

    Its instructions start in issue order as they become ready; one that waits holds up no other.
    `with stream:` makes it current for this asyncio task alone.
    """

    __slots__ = ("__weakref__", "_lane", "device", "name")

    def __init__(self, device: Any = "cpu", name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Stream: name must be a string, not {type(name).__name__}")
        ledger.start()
        self.device = hooks.find_device(device)
        self.name = f"stream-{next(_numbers)}" if name is None else name
        # Instructions and the thread hold the lane, not this handle, so dropping it is noticed.
        self._lane = Lane(self.name, origin.capture(), new_launcher=self.device._new_launcher)

    def __enter__(self) -> Self:
        self._open_lane()
        entered_stream.set(EnteredStream(self, entered_stream.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = entered_stream.get()
        if entered is not None and entered.stream is self:
            entered_stream.set(entered.outer)

    def close(self) -> None:
        """Take no more work, and end the thread once what is queued has finished.

        It does not wait for that work. Dropping the last reference does the same.
        """
        workers = list(self._lane.workers)
        self._release()
        for worker in workers:
            if worker.dismissed and not holding_lock():
                worker.join(_CLOSE_PATIENCE)

    def __del__(self) -> None:
        if hasattr(self, "_lane"):
            self._release()

    def __repr__(self) -> str:
        closed = " closed" if self._lane.closing else ""
        return f"<Stream {self.name!r} on {self.device}{closed}>"

    def _open_lane(self) -> Lane:
        lane = self._lane
        if lane.closing:
            caller = enclosing_instruction()
            # Queued work still finishes, and that includes what it issues.
            if caller is None or caller._lane is not lane:
                raise ClosedError(f"stream {self.name!r} is closed; make a new one")
        return lane

    def _release(self) -> None:
        lane = self._lane
        lane.closing = True
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        if lane.workers and not ledger.closed:
            change(lane.dismiss_if_unused)
