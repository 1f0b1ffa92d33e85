"""Which item a stage works on next, and in which order its results go on. No threads, no I/O.

The run's lock guards all state here. Items are held by stages, never by instructions, so a reset
may cancel every instruction and lose nothing.
"""

from __future__ import annotations

import heapq
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.data.engine.stats import Meter
from aioflow.data.errors import Failed, blame, never_silent, short_repr
from aioflow.runtime import Node

if TYPE_CHECKING:
    from aioflow.data.engine.run import Run
    from aioflow.data.engine.worker import Joinable

NOTHING: Any = object()  # as a result, it is dropped

Origin = tuple[int, Any]  # an item's number in the source, and the item if it is a path or the like
Entry = tuple[Any, int, Origin]  # a value in a queue, its bytes, and where it came from


class Limits(NamedTuple):
    """A queue is full once it has reached either."""

    items: float = math.inf
    bytes: float = math.inf


UNLIMITED = Limits()


def origin_of(number: int, item: Any) -> Origin:
    """Keeps the item only if it is a short name, since it stays until the last stage."""
    is_name = isinstance(item, os.PathLike) or (type(item) is str and len(item) < 1024)
    return number, item if is_name else None


class Stage:
    """Takes entries from the queue of the stage before it, and fills its own."""

    def __init__(self, meter: Meter, limits: Limits) -> None:
        self.run: Run
        self.meter = meter
        self.upstream: Stage | None = None
        self.downstream: Stage | None = None
        self.input: deque[Entry] = deque([(None, 0, (0, None))])  # a source's only input
        self.output: deque[Entry] = deque()
        self.held_bytes = 0  # in `output`, and in results that wait for earlier ones
        self.max_items, self.max_bytes = limits
        self.quota = math.inf  # of results in all; the run raises it for a source that has one
        self.ended = False
        self.error: BaseException | None = None  # follows the last of `output`

    def update(self) -> None:
        """Start whatever has become possible."""
        raise NotImplementedError

    def pop(self) -> Entry:
        """For the next stage, which then calls `update`."""
        entry = self.output.popleft()
        self.held_bytes -= entry[1]
        self.meter.queued, self.meter.queued_bytes = len(self.output), self.held_bytes
        return entry

    def discard(self) -> None:
        """Free the items of a run that has closed."""
        self.output.clear()
        self.ended, self.error = True, None
        self.meter.queued = self.meter.queued_bytes = 0

    # These three are called without the lock.

    def needs(self) -> list[Node]:
        """The instructions that its next result is waiting for."""
        return [] if self.upstream is None else self.upstream.needs()

    def pause(self) -> None:
        """Give up threads and processes, until the run next calls `update`."""

    def close(self) -> list[Joinable]:
        """Returns the threads that are going to end."""
        return []

    def _has_room(self) -> bool:
        """An empty queue takes a result of any size."""
        meter, output = self.meter, self.output
        return meter.items < self.quota and (
            not output or (len(output) < self.max_items and self.held_bytes < self.max_bytes)
        )

    def _next_input(self) -> Entry:
        return self.input.popleft() if self.upstream is None else self.upstream.pop()

    def _input_has_ended(self) -> bool:
        return not self.input and (self.upstream is None or self.upstream.ended)

    def _input_error(self) -> BaseException | None:
        return None if self.upstream is None else self.upstream.error

    def _emit(self, entry: Entry) -> None:
        meter = self.meter
        self.output.append(entry)
        meter.items += 1
        meter.queued, meter.queued_bytes = len(self.output), self.held_bytes

    def _end(self, error: BaseException | None) -> None:
        self.ended, self.error = True, error
        self.meter.stop()

    def _tell_downstream(self) -> None:
        if self.downstream is None:
            self.run.notify()
        else:
            self.downstream.update()


class InlineStage(Stage):
    """Only rearranges entries. That is quick, so whichever thread holds the lock does it."""

    def __init__(
        self,
        meter: Meter,
        limits: Limits,
        push: Callable[[Entry], Iterable[Entry]],
        flush: Callable[[], Iterable[Entry]] | None = None,
    ) -> None:
        """`push` gives what follows from one more input, and `flush` what is left at the end."""
        super().__init__(meter, limits)
        self._push, self._flush = push, flush
        self._pending: Iterator[Entry] = iter(())
        self._updating = False  # its neighbours call back

    def update(self) -> None:
        if self._updating:
            return
        self._updating = True
        try:
            while self._step():
                pass
        finally:
            self._updating = False
        self.meter.note(0, not self._has_room())

    def discard(self) -> None:
        super().discard()
        self._pending, self._push, self._flush = iter(()), lambda _: (), None

    def _step(self) -> bool:
        """Move all that can move, then tell the neighbours; False if nothing could."""
        took = gave = False
        while not self.ended and self._has_room():
            if (entry := next(self._pending, None)) is not None:
                self.held_bytes += entry[1]
                self._emit(entry)
                gave = True
            elif self.input:
                self._pending = iter(self._push(self._next_input()))
                took = True
            elif not self._input_has_ended():
                break
            elif (error := self._input_error()) is not None or self._flush is None:
                self._end(error)
                gave = True
            else:
                self._pending, self._flush = iter(self._flush()), None
        if gave:
            self._tell_downstream()
        if took and self.upstream is not None:
            self.upstream.update()
        return took or gave


class Job:
    """One input and its results. Its worker sets `result` and the flags, without the lock."""

    __slots__ = ("done", "interrupted", "item", "iterator", "origin", "result", "waiting", "worker")

    def __init__(self, item: Any, origin: Origin) -> None:
        self.item, self.origin = item, origin
        self.worker: int | None = None
        self.iterator: Any = None  # if the stage gives many results for one input
        self.result: tuple[Any, int] | None = None  # of the latest step, and its bytes
        self.done = self.interrupted = False
        self.waiting: list[tuple[Any, int]] | None = None  # results held back by earlier jobs


class Fatal(Failed):
    """A failure that no budget covers."""


class WorkerStage(Stage):
    """Hands jobs to numbered workers, and wakes those for which there is something to do.

    A job that `expands` gives its results one step at a time, so a full queue suspends it. It stays
    with one worker, since a generator may be tied to its thread or task.
    """

    def __init__(
        self,
        meter: Meter,
        limits: Limits,
        *,
        expands: bool = False,
        ordered: bool = True,
        names_failures: bool = False,
    ) -> None:
        super().__init__(meter, limits)
        self._expands, self._ordered, self._names_failures = expands, ordered, names_failures
        self._jobs: dict[Job, bool] = {}  # in order of input, and whether each has finished
        self._retries: deque[Job] = deque()
        self._expanding: dict[int, Job] = {}  # by worker
        self._running = 0
        # A worker that is in none of these three is working.
        self._idle = list(range(meter.concurrency))  # a heap
        self._suspended: set[int] = set()
        self._waking: set[int] = set()

    def update(self) -> None:
        if self.ended:
            return
        if not self._jobs and self._input_has_ended():
            self._end(self._input_error())
            self._tell_downstream()
            return
        room = self._room()
        self.meter.note(self._running, room <= 0 or bool(self._suspended))
        if (self._idle or self._suspended) and self._may_wake():
            wanted = len(self._retries) + min(max(room, 0), len(self.input)) - len(self._waking)
            while wanted > 0 and self._idle:
                wanted -= 1
                self._waking.add(number := heapq.heappop(self._idle))
                self._wake(number)
            for number in list(self._suspended):
                if (job := self._expanding.get(number)) and self._may_expand(job):
                    self._suspended.remove(number)
                    self._wake(number)

    def discard(self) -> None:
        super().discard()
        self._jobs.clear()
        self._retries.clear()

    def never_woke(self, number: int) -> None:
        self._waking.discard(number)
        self._rest(number)

    def _wake(self, number: int) -> None:
        """See that the worker calls `_exchange`, or that `never_woke` is called."""
        raise NotImplementedError

    def _may_wake(self) -> bool:
        return not self.run.closed

    # For workers, which hold no lock.

    def _exchange(self, number: int, last: Job | None, may_claim: bool) -> Job | None:
        """Hand in a step of the `last` job and get the next. With none, the worker is to sleep."""
        with self.run.lock:
            self._hand_in(number, last)
            job = self._claim(number) if may_claim and not self.ended else None
            if job is None:
                self._rest(number)
            else:
                self._running += 1
            self.update()
            if job is not None and job.iterator is None and self.upstream is not None:
                self.upstream.update()
            return job

    def _fail(self, job: Job, error: BaseException, *, fatal: bool) -> Failed:
        if self._names_failures and self.upstream is None:
            doing = f"reading item {self.meter.items} of {self.meter.name}"
            error = blame(error, doing, stage=self.meter.name, index=self.meter.items, item=None)
        elif self._names_failures:
            item, (index, name), error = self._culprit(job.item, job.origin, error)
            origin = f"source item {index}"
            if name is not None and name is not item:
                origin += f", {short_repr(name)}"
            doing = f"stage {self.meter.name!r} worked on {short_repr(item)} ({origin})"
            error = blame(error, doing, stage=self.meter.name, index=index, item=item)
        else:
            error = never_silent(error, f"stage {self.meter.name!r}")
        fatal = fatal or self.upstream is None or not isinstance(error, Exception)
        return Fatal(error) if fatal else Failed(error)

    def _culprit(self, item: Any, origin: Any, error: BaseException) -> tuple[Any, Any, Any]:
        """The item, origin and error to report. A stage that works on groups knows better."""
        return item, origin, error

    # Under the lock again.

    def _room(self) -> Any:
        """For how many more jobs. Finished ones that wait for an earlier one take up room too."""
        if (
            self.held_bytes >= self.max_bytes
            or self.meter.items >= self.quota
            or self.run.throttled
        ):
            return 0
        return self.max_items + self.meter.concurrency - len(self.output) - len(self._jobs)

    def _may_expand(self, job: Job) -> bool:
        if not self._ordered or job is next(iter(self._jobs)):
            return self._has_room()
        return len(job.waiting or ()) < self.max_items and self.held_bytes < self.max_bytes

    def _claim(self, number: int) -> Job | None:
        if (job := self._expanding.get(number)) is not None:
            return job if self._may_expand(job) else None
        if self._retries:
            job = self._retries.popleft()
        elif self.input and self._room() > 0:
            item, _, origin = self._next_input()
            self._jobs[job := Job(item, origin)] = False
        else:
            return None
        job.worker = number
        if self._expands:
            self._expanding[number] = job
        return job

    def _rest(self, number: int) -> None:
        if number in self._expanding:
            self._suspended.add(number)
        else:
            heapq.heappush(self._idle, number)

    def _hand_in(self, number: int, job: Job | None) -> None:
        if self.run.closed:
            self.run.discard()
        if job is None:
            self._waking.discard(number)
            return
        self._running -= 1
        if self._expands and (job.done or job.interrupted):
            self._expanding.pop(number, None)
        result, job.result = job.result, None
        if self.ended:
            return
        if job.interrupted:
            job.interrupted, job.worker = False, None
            self._retries.append(job)
            return
        if result is not None:
            self.held_bytes += result[1]
            job.waiting = [result] if job.waiting is None else [*job.waiting, result]
        self._jobs[job] = job.done
        before = self.meter.items
        if not self._ordered:
            self._release(job)
        else:
            while self._jobs and self._release(next(iter(self._jobs))):
                pass
        if self.meter.items != before or self.ended:
            self._tell_downstream()

    def _release(self, job: Job) -> bool:
        """Pass its results on; True if there will be no more."""
        results, job.waiting = job.waiting or (), None
        for value, nbytes in results:
            if not isinstance(value, Failed):
                origin = job.origin if self.upstream else origin_of(self.meter.items, value)
                self._emit((value, nbytes, origin))
                continue
            self.meter.failures += 1
            if type(value) is Fatal or not self.run.skip(value.error):
                self._end(value.error)
                return False
        if finished := self._jobs[job]:
            del self._jobs[job]
        return finished

    def _next_worker(self) -> int | None:
        """Without the lock: the worker of the oldest job, if there is one."""
        jobs = [job for job, finished in self._jobs.copy().items() if not finished]
        return jobs[0].worker if jobs else None
