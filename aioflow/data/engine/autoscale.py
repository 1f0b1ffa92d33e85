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
_WEIGHT = 0.25  # of one measurement in the average: on a busy host, one in ten is low by chance
_SAMPLE_PERIOD = 0.01  # seconds, as are the rest
_STALL_TIMEOUT = 0.1  # base threads that start nothing may be spinning until another sample loads
_SHORTEST_BOOST = 0.03
_LONGEST_BOOST = 2.0


class Autoscaler:
    """The first `base` threads always work. The extra ones work during a boost, which is timed.

    An extra thread depends on no thread that is in a sample: it measures the others itself, or
    queues behind the one that does.
    """

    def __init__(self, base: int) -> None:
        self.base = base
        self.closed = Latch()
        self._clocks: dict[int, int] = {}  # of CPU time; each thread sets its own
        self._last_progress = time.monotonic()  # by any base thread
        self._measuring = threading.Lock()  # guards writes to the next three
        self._average_share = _PRESUMED_SHARE
        self._boost_end = 0.0
        self._next_boost = _SHORTEST_BOOST

    def register(self, number: int) -> Callable[[], bool]:
        """Returns what the calling thread asks before each sample: whether it is wanted."""
        with contextlib.suppress(AttributeError):  # without such clocks, the cores seem idle
            self._clocks[number] = time.pthread_getcpuclockid(threading.get_ident())
        return self._note_progress if number < self.base else self._is_boosted

    def wait_until_wanted(self, has_work: Callable[[], bool]) -> bool:
        """For an extra thread. False means that no work is left."""
        with self._measuring:
            while has_work():
                if self._is_boosted():
                    return True
                share = self._busy_share()
                if has_work() and self._needs_boost(share):  # not just idle for lack of work
                    self._boost()
                    return True
        return False

    def _note_progress(self) -> bool:
        self._last_progress = time.monotonic()
        return True

    def _is_boosted(self) -> bool:
        return time.monotonic() < self._boost_end

    def _needs_boost(self, share: float) -> bool:
        if time.monotonic() - self._last_progress > _STALL_TIMEOUT:
            return True
        if share >= _BUSY_SHARE:
            self._next_boost = _SHORTEST_BOOST
        self._average_share += _WEIGHT * (share - self._average_share)
        return self._average_share < _BUSY_SHARE

    def _boost(self) -> None:
        self._boost_end = time.monotonic() + self._next_boost
        self._next_boost = min(4 * self._next_boost, _LONGEST_BOOST)
        self._average_share = _PRESUMED_SHARE

    def _busy_share(self) -> float:
        """Of the cores, over the next moment. Extra threads count, or a boost would bring more."""
        began, before = time.monotonic(), self._cpu_seconds()
        self.closed.wait(_SAMPLE_PERIOD)
        used = sum(now - before.get(clock, now) for clock, now in self._cpu_seconds().items())
        return used / (self.base * (time.monotonic() - began))

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        for clock in self._clocks.copy().values():
            with contextlib.suppress(OSError):  # a reset has ended that thread
                seconds[clock] = time.clock_gettime(clock)
        return seconds
