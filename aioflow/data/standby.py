"""Threads beyond the number of cores work only while the others leave a core idle, or are stuck.

For samples that wait on a disk or a network, that is all the time. For those that compute, more
threads than cores only pass the GIL round, which costs a fifth of the speed.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from aioflow.runtime.wakeups import Latch

_BUSY_SHARE = 0.75
_LOOK = 0.01  # seconds, as are the rest
_PATIENCE = 0.1  # with regulars that claim nothing: they may be spinning until another sample loads
_SHORTEST_CALL = 0.03
_LONGEST_CALL = 2.0


class Standby:
    """The first `regulars` threads always work. The rest are reserves, which wait to be called.

    A reserve depends on no thread that is in a sample: it watches the regulars itself, or queues
    behind the one that does.
    """

    def __init__(self, regulars: int) -> None:
        self.regulars = regulars
        self.dismissed = Latch()
        self._clocks: dict[int, int] = {}  # of CPU time; each regular sets its own
        self._last_claim = time.monotonic()  # by any regular
        self._watching = threading.Lock()  # guards writes to the next two
        self._called_until = 0.0
        self._next_call = _SHORTEST_CALL

    def turnstile(self, number: int, has_work: Callable[[], bool]) -> Callable[[], bool]:
        """What the calling thread passes before each claim. False means that no work is left."""
        if number >= self.regulars:
            return lambda: self._called() or self._wait_for_call(has_work)
        with contextlib.suppress(AttributeError):  # without such clocks, regulars seem idle
            self._clocks[number] = time.pthread_getcpuclockid(threading.get_ident())
        return self._note_claim

    def _note_claim(self) -> bool:
        self._last_claim = time.monotonic()
        return True

    def _called(self) -> bool:
        return time.monotonic() < self._called_until

    def _wait_for_call(self, has_work: Callable[[], bool]) -> bool:
        with self._watching:
            while has_work():
                if self._called():
                    return True
                if self._busy_share() >= _BUSY_SHARE and not self._stuck():
                    self._next_call = _SHORTEST_CALL
                elif has_work():  # or they were idle only for lack of it
                    self._called_until = time.monotonic() + self._next_call
                    self._next_call = min(4 * self._next_call, _LONGEST_CALL)
                    return True
        return False

    def _stuck(self) -> bool:
        return time.monotonic() - self._last_claim > _PATIENCE

    def _busy_share(self) -> float:
        """How much of the next moment the regulars spend on a core."""
        clocks = list(self._clocks.values())
        try:
            began, before = time.monotonic(), sum(map(time.clock_gettime, clocks))
            self.dismissed.wait(_LOOK)
            used = sum(map(time.clock_gettime, clocks)) - before
        except OSError:  # a reset has ended one
            return 0.0
        return used / (self.regulars * (time.monotonic() - began))
