"""Decides when queued work runs. It has no thread: API calls lend it theirs, under the lock."""

import random

import numpy as np

from .errors import ILLEGAL_ADDRESS, Trap
from .guard import guard

# The chance that an API call runs some work. Each seed keeps to one, since a GPU that lags far
# behind and a GPU that nearly keeps up expose different mistakes.
_EAGERNESS = (0.0, 0.3, 0.03, 0.7)


class Engine:
    def __init__(self):
        self.faults = {}  # by GPU: the status, and the exception of a kernel's body if any
        self._busy = {}  # queues with pending work, as an ordered set
        self.reseed(0)

    def reseed(self, seed):
        self.random = random.Random(seed)
        self._eagerness = _EAGERNESS[seed % len(_EAGERNESS)]

    def submit(self, queue, run, needs):
        self._busy[queue] = None
        return queue.append(run, needs)

    def maybe_step(self):
        while self._busy and self.random.random() < self._eagerness and self.step():
            pass

    def step(self):
        """Run one piece of work from any queue. False if none can run."""
        ready = [queue for queue in self._busy if self._can_run(queue.pending[0])]
        if ready:
            self._run_next(self.random.choice(ready))
        return bool(ready)

    def run_all(self):
        while self.step():
            pass

    def run_up_to(self, mark):
        """Run only what `mark` depends on. False if a hold or a fault is in the way."""
        goals = [mark]
        while goals:
            queue = goals[-1].queue
            if queue.gpu in self.faults:
                return False
            if goals[-1].reached:
                goals.pop()
                continue
            work = queue.pending[0]
            if unmet := [need for need in work.needs if not self._is_settled(need)]:
                goals.append(self.random.choice(unmet))
            elif work.held:
                return False
            else:
                self._run_next(queue)
        return True

    def finish_everything(self):
        for queue in self._busy:
            for work in queue.pending:
                work.held = False
        self.run_all()

    def _is_settled(self, need):
        return need.reached or need.queue.gpu in self.faults

    def _can_run(self, work):
        return not work.held and all(self._is_settled(need) for need in work.needs)

    def _run_next(self, queue):
        work = queue.pending[0]
        for need in work.needs:
            if not need.reached:  # it never will be, and no waiter may hang on that
                self._fail(queue.gpu, *self.faults[need.queue.gpu])
                return
        if work.run is not None:
            try:
                with np.errstate(all="ignore"):
                    work.run()
            except Trap as trap:
                self._fail(queue.gpu, trap.status, None)
                return
            except Exception as error:
                self._fail(queue.gpu, ILLEGAL_ADDRESS, error)
                return
        queue.pending.popleft()
        queue.finished += 1
        if not queue.pending:
            del self._busy[queue]

    def _fail(self, gpu, status, cause):
        self.faults[gpu] = (status, cause)
        for queue in [queue for queue in self._busy if queue.gpu == gpu]:
            queue.pending.clear()
            del self._busy[queue]
        guard.wake_all()
