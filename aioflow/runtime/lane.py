"""A queue of ready instructions and the threads that serve it. Guarded by the ledger's lock.

A named stream is a lane with one thread. Work with no stream named goes to a lane with a thread per
core, and gets its thread only when it is ready, so a slow instruction strands nothing behind it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

from aioflow.runtime import temporaries, threads
from aioflow.runtime.ledger import effects, ledger
from aioflow.runtime.states import FETCH, READY, RUNNING, TINY
from aioflow.runtime.worker import Worker

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.launcher import Launcher
    from aioflow.runtime.origin import Origin

# A chain keeps its thread, and its warm cache, until it is this far ahead of older ready work.
_CHAIN_LEAD = 256

next_lane_number = itertools.count().__next__


class Lane:
    """While it has pending work it has a thread, so exit never needs to start one."""

    def __init__(
        self,
        name: str,
        origin: Origin | None,
        *,
        coroutines: Lane | None = None,
        new_launcher: Callable[[], Launcher] | None = None,
        follows_launches: bool = True,
    ) -> None:
        """Given a lane for its `coroutines`, this one is a pool, and runs plain functions only.

        The session's own lanes have no `origin`. A device's have a `new_launcher`, and their work
        is ready when its predecessors are launched, unless `follows_launches` is off.
        """
        self.name = name
        self.number = next_lane_number()
        self.named = origin is not None
        self.origin = origin or []
        self.coroutines = coroutines
        self.pooled = coroutines is not None
        self.new_launcher = new_launcher
        self.follows_launches = follows_launches and new_launcher is not None
        self.closing = False
        self.owner = "stream"  # what `aioflow inspect` says that its threads are for
        self.clear()

    def clear(self) -> None:
        self.pending = 0
        self.completed = 0  # this and the next are only reported, so they go without the lock
        self.busy_seconds = 0.0
        self.ready: list[tuple[int, Instruction[Any]]] = []  # a heap, oldest first
        self.chores: deque[Callable[[], None]] = deque()  # shares of an op that another thread runs
        self.workers: list[Worker] = []
        self.idle: list[Worker] = []
        self.blocked = 0  # threads that wait for other instructions

    def push(self, ready: Instruction[Any], finisher: Worker | None) -> None:
        """Queue `ready`. A `finisher` of this lane takes one successor itself, with no wake-up."""
        if finisher is not None and finisher.lane is self and finisher.successor is None:
            finisher.successor = ready
        elif len(self.idle) == len(self.workers) > 0 and self.idle[-1].loop is not None:
            worker = self.idle[-1]  # with all idle nothing is queued, so it goes straight there
            worker.successor = ready
            effects.append(worker.wake)
            ledger.awake.add(worker)
            del self.idle[-1]
        else:
            self.enqueue(ready)
            if ready._kind == FETCH and (finisher is None or finisher.lane is not self):
                self.rouse(beyond_cores=1)  # a finished value must not wait for unrelated work
            elif ready._kind != TINY or not self._about_to_look(finisher):
                self.rouse()

    def enqueue(self, ready: Instruction[Any]) -> None:
        heappush(self.ready, (-ready._number if ready._kind == FETCH else ready._number, ready))

    def rouse(self, beyond_cores: int = 0) -> None:
        """Put one more thread to work, if that keeps within the cores."""
        if self.pooled and self._active() >= ledger.options.cores + beyond_cores:
            return
        if not self.idle and self.pooled and threads.has_room():
            self.add_worker()
        if self.idle:
            worker = self.idle[-1]  # the last to fall idle, so that a slow chain stays put too
            effects.append(worker.wake)
            ledger.awake.add(worker)
            del self.idle[-1]

    def take(self, worker: Worker) -> Instruction[Any] | None:
        """The next instruction for `worker`. With None it is idle, or has been woken again."""
        chosen, worker.successor = worker.successor, None
        ready = self.ready
        if chosen is not None and chosen._state == READY and not ready and not ledger.held_bytes:
            chosen._state = RUNNING
            worker.current = chosen
            return chosen
        surplus = (
            self.pooled and bool(ready or self.chores) and self._active() > ledger.options.cores
        )
        if chosen is not None and chosen._state == READY and ready:
            lead = _CHAIN_LEAD if self.pooled else 0
            if chosen._kind != FETCH and (ready[0][0] < 0 or chosen._number > ready[0][0] + lead):
                self.push(chosen, None)
                chosen = None
        while chosen is not None or (
            ready and not worker.dismissed and (not surplus or ready[0][0] < 0)
        ):
            if chosen is None:
                chosen = heappop(ready)[1]
            if chosen._state == READY and not (
                ledger.held_bytes > ledger.options.high_water_bytes and temporaries.postpone(chosen)
            ):
                chosen._state = RUNNING
                worker.current = chosen
                if ready and chosen._kind != TINY and self.pooled:
                    self.rouse()  # tiny ops may have been left for this thread
                return chosen
            chosen = None
        worker.current = None
        if self.chores and not surplus and not worker.dismissed:
            effects.append(worker.wake)
        else:
            ledger.awake.discard(worker)
            if not worker.dismissed:
                self.idle.append(worker)
        return None

    def add_worker(self) -> None:
        worker = self.new_worker(threads.free_slot(self.name))
        ledger.drives_devices |= worker.launcher is not None
        effects.append(worker.start)
        # No call between these, so an interrupt cannot leave the worker half registered.
        ledger.workers[worker.slot] = worker
        self.workers += [worker]
        self.idle += [worker]

    def new_worker(self, slot: int) -> Worker:
        return Worker(self, slot)

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        """What `instruction` waits for besides its predecessors."""
        return ()

    def dismiss_if_unused(self) -> None:
        """End the threads unless work is pending. The next instruction starts one again."""
        if not self.pending:
            for worker in self.workers:
                worker.dismissed = True
                effects.append(worker.wake)
            self.workers, self.idle, self.ready = [], [], []

    @property
    def launcher(self) -> Launcher | None:
        """Of a device's lane, while it has a thread."""
        workers = self.workers
        return workers[0].launcher if workers else None

    def _about_to_look(self, finisher: Worker | None) -> bool:
        """Whether a thread will soon look for work. Tiny ops hold the GIL: one thread is best."""
        for worker in self.workers:
            current = worker.current
            if worker is finisher or (current is not None and current._kind == TINY):
                return True
        return False

    def _active(self) -> int:
        return len(self.workers) - len(self.idle) - self.blocked


# Coroutines get a thread of their own: a long function would freeze them, and one loop lets them
# share locks, queues and connections.
coroutine_lane = Lane("coroutines", None)
cpu_pool = Lane("cpu", None, coroutines=coroutine_lane)
