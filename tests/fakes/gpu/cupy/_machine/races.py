"""Finds accesses that nothing orders. Among queues, the order that happens to run plays no part."""

import os
import sys
import threading

import numpy as np

from .observations import Race, races

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Launch:
    """A kernel or a copy, and who asked for it."""

    __slots__ = ("file", "line", "name", "queue", "thread", "tick")

    def __init__(self, name, queue):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        self.file, self.line = frame.f_code.co_filename, frame.f_lineno
        self.thread = threading.current_thread().name
        self.name, self.queue, self.tick = name, queue, queue.launched

    def describe(self, writes):
        return (
            f"{'write' if writes else 'read'} by {self.name} on {self.queue.name}, "
            f"launched by {self.thread} at {self.file}:{self.line}"
        )


def overlap(first, second):
    try:
        return np.shares_memory(first, second, max_work=100_000)
    except np.exceptions.TooHardError:
        return True


def note_access(launch, region, writes):
    """A block's history holds, for each queue, its latest access to each extent, oldest first."""
    history, view = region.block.history, region.view
    for queue in list(history):
        _forget_finished(history, queue)
    for queue, accesses in history.items():
        if queue is launch.queue:
            continue
        seen = launch.queue.has_seen(queue)
        for earlier, earlier_view, earlier_writes in reversed(accesses.values()):
            if earlier.tick <= seen:
                break
            if (writes or earlier_writes) and overlap(view, earlier_view):
                races.append(Race(earlier.describe(earlier_writes), launch.describe(writes)))
                break
    own = history.setdefault(launch.queue, {})
    extent = (region.ptr, view.shape, view.strides, view.itemsize, writes)
    own.pop(extent, None)
    own[extent] = (launch, view, writes)


def note_self_overlap(launch, source, target):
    """For work whose threads read and write in no order: memcpy and scatter."""
    if source.block is target.block and overlap(source.view, target.view):
        races.append(Race(launch.describe(False), launch.describe(True)))


def note_free(block):
    for queue, accesses in block.history.items():
        launch, _, writes = next(reversed(accesses.values()))
        if launch.tick > queue.known:
            races.append(Race(launch.describe(writes), "free of the pinned memory by the host"))


def _forget_finished(history, queue):
    accesses = history[queue]
    while accesses:
        extent = next(iter(accesses))
        if accesses[extent][0].tick > queue.known:
            return
        del accesses[extent]
    del history[queue]


class Watch:
    """Notices the host changing pinned bytes before it has been told that their copy is over."""

    def __init__(self, launch, region, writes):
        self.tick = launch.tick
        self._launch, self._region, self._writes = launch, region, writes
        self._reported = False
        self.accept()
        region.block.watches.append(self)
        launch.queue.watches.append(self)

    def covers(self, view):
        return np.may_share_memory(view, self._region.view)

    def accept(self):
        self._expected = self._region.view.tobytes()

    def check(self):
        if not self._reported and self._region.view.tobytes() != self._expected:
            self._reported = True
            races.append(
                Race(self._launch.describe(self._writes), "write to pinned memory by the host")
            )

    def end(self):
        self.check()
        self._region.block.watches.remove(self)
