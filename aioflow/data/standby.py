"""Threads beyond the number of cores work only while the others leave a core idle, or are stuck.

For samples that wait on a disk or a network, that is all the time. For those that compute, more
threads than cores only pass the GIL round, which costs a fifth of the speed.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from aioflow.runtime import Latch

_BUSY_SHARE = 0.75  # of the cores; below that, more threads gain more than they cost
_PRESUMED_SHARE = 0.9
_WEIGHT = 0.25  # of one look in the average: on a busy host, one in ten is low by chance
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
        self._clocks: dict[int, int] = {}  # of CPU time; each thread sets its own
        self._last_claim = time.monotonic()  # by any regular
        self._watching = threading.Lock()  # guards writes to the next three
        self._average_share = _PRESUMED_SHARE
        self._called_until = 0.0
        self._next_call = _SHORTEST_CALL

    def turnstile(self, number: int, has_work: Callable[[], bool]) -> Callable[[], bool]:
        """What the calling thread passes before each claim. False means that no work is left."""
        with contextlib.suppress(AttributeError):  # without such clocks, the cores seem idle
            self._clocks[number] = time.pthread_getcpuclockid(threading.get_ident())
        if number < self.regulars:
            return self._note_claim
        return lambda: self._called() or self._wait_for_call(has_work)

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
                share = self._busy_share()
                if has_work() and self._needs_reserves(share):  # not just idle for lack of work
                    self._call()
                    return True
        return False

    def _needs_reserves(self, share: float) -> bool:
        if time.monotonic() - self._last_claim > _PATIENCE:
            return True
        if share >= _BUSY_SHARE:
            self._next_call = _SHORTEST_CALL
        self._average_share += _WEIGHT * (share - self._average_share)
        return self._average_share < _BUSY_SHARE

    def _call(self) -> None:
        self._called_until = time.monotonic() + self._next_call
        self._next_call = min(4 * self._next_call, _LONGEST_CALL)
        self._average_share = _PRESUMED_SHARE

    def _busy_share(self) -> float:
        """Of the cores, over the next moment. Reserves count, or one call would bring the next."""
        began, before = time.monotonic(), self._cpu_seconds()
        self.dismissed.wait(_LOOK)
        used = sum(now - before.get(clock, now) for clock, now in self._cpu_seconds().items())
        return used / (self.regulars * (time.monotonic() - began))

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        for clock in self._clocks.copy().values():
            with contextlib.suppress(OSError):  # a reset has ended that thread
                seconds[clock] = time.clock_gettime(clock)
        return seconds
