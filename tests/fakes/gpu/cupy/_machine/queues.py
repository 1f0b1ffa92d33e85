"""Streams as the driver sees them, with the vector clocks that say what precedes what.

Work is numbered by ticks within its queue. The host's clock is spread over the queues, as `known`.
"""

from collections import deque
from typing import NamedTuple


class Mark(NamedTuple):
    """A point in a queue, with the ticks of other queues that precede it."""

    queue: "Queue"
    tick: int
    clock: dict

    @property
    def reached(self):
        return self.queue.finished >= self.tick


class Work:
    __slots__ = ("held", "needs", "run")

    def __init__(self, run, needs):
        self.run = run
        self.needs = needs
        self.held = False


class Capture:
    def __init__(self):
        self.launches = []  # each a name, what to run, and the regions read and written
        self.invalidated = False


class Queue:
    def __init__(self, name, gpu, blocking):
        self.name = f"{name} of GPU {gpu}"
        self.gpu = gpu
        self.blocking = blocking
        self.pending = deque()
        self.launched = 0
        self.finished = 0
        self.known = 0  # the last tick that the host has been told is finished
        self.watches = deque()  # on the pinned memory of copies later than `known`
        self.capture = None  # while the stream is being captured
        self._clock = {}  # replaced and never changed, so that marks can share it

    def mark(self):
        return Mark(self, self.launched, self._clock)

    def append(self, run, needs):
        for mark in needs:
            self._merge(mark)
        work = Work(run, needs)
        self.pending.append(work)
        self.launched += 1
        return work

    def has_seen(self, other):
        """The last tick of `other` that precedes whatever is launched here next."""
        return max(other.known, self._clock.get(other, 0))

    def _merge(self, mark):
        clock = dict(self._clock)
        for queue, tick in (*mark.clock.items(), (mark.queue, mark.tick)):
            clock[queue] = max(tick, clock.get(queue, 0))
        self._clock = {queue: tick for queue, tick in clock.items() if tick > queue.known}


def tell_host(mark):
    for queue, tick in (*mark.clock.items(), (mark.queue, mark.tick)):
        queue.known = max(queue.known, tick)
        while queue.watches and queue.watches[0].tick <= tick:
            queue.watches.popleft().end()
