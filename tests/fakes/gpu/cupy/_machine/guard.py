"""The machine's one lock, which also keeps the garbage collector out.

A collection would run callers' finalizers in the middle of a driver call. They could then re-enter
the driver, or deadlock on locks of their own, in ways that real CUDA never allows.
"""

import gc
import threading
from collections import deque


class Guard:
    def __init__(self):
        self._condition = threading.Condition(threading.RLock())
        self._was_collecting = []  # one entry for each level of the holder's nesting
        self._postponed = deque()

    def __enter__(self):
        self._condition.acquire()
        self._was_collecting.append(gc.isenabled())
        gc.disable()
        if self._postponed and len(self._was_collecting) == 1:
            self._catch_up()

    def __exit__(self, *exception):
        if self._was_collecting.pop():
            gc.enable()
        self._condition.release()

    def postpone(self, function, *args):
        """For destructors: takes no lock, and runs before whoever next takes it sees anything."""
        self._postponed.append((function, args))

    def wait(self):
        levels, self._was_collecting = self._was_collecting, []
        if levels[0]:
            gc.enable()
        try:
            self._condition.wait()
        finally:
            self._was_collecting = [gc.isenabled(), *levels[1:]]
            gc.disable()
        self._catch_up()

    def wake_all(self):
        self._condition.notify_all()

    def start_afresh_after_fork(self):
        if any(self._was_collecting):
            gc.enable()
        self.__init__()

    def _catch_up(self):
        while self._postponed:
            function, args = self._postponed.popleft()
            function(*args)


guard = Guard()
