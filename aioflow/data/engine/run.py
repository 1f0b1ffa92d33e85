"""One pass through a chain of stages, from the consumer's side, and its part in resets and exit."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aioflow._platform import never_free
from aioflow.data.engine.stage import NOTHING, Stage, WorkerStage
from aioflow.data.engine.stats import CONSUMER, Meter
from aioflow.data.engine.tasks import TaskLoop, TaskStage
from aioflow.data.engine.worker import Joinable, WorkerThread
from aioflow.data.engine.worker_pool import open_pools
from aioflow.data.errors import never_silent
from aioflow.runtime import (
    AioflowError,
    Callsite,
    ClosedError,
    ForkError,
    Node,
    detached_context,
    hooks,
)

NOT_YET = object()
END = object()

T = TypeVar("T")

open_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


class Run:
    """`lock` guards the stages. Finalizers, resets and the runtime's callbacks never wait for it:
    they set flags and `notify` the consumer, which does the rest when it next asks."""

    def __init__(
        self,
        owner: str,
        name: str,
        callsite: Callsite,
        stages: Sequence[Stage],
        *,
        in_async_for: bool,
        inline: bool = False,
        prefetch: int | None = None,
    ) -> None:
        """If `inline`, the consumer does the work of threads. With `prefetch`, the source stays
        only that many results ahead of the consumer."""
        self.owner, self.name, self.callsite, self.stages = owner, name, callsite, stages
        self.inline = inline
        self.lock = threading.Lock()
        self.context = detached_context()
        self.consumer = Meter(CONSUMER, "loop", 1)
        self.closed = False
        self.paused = True
        self.pauses = 0
        self.throttled = False  # no stage starts an item; guarded by the lock
        self.ending: list[Joinable] = []  # the threads that `close` has told to end
        self.waiters: list[Callable[[], object]] = []  # each is called once, at the next change
        self.never_woken: deque[tuple[WorkerStage, int]] = deque()
        self.for_consumer: deque[Callable[[], object]] = deque()  # work, if it is inline
        self._prefetch = prefetch
        self._taking = threading.RLock()  # consumers take turns
        self._error: BaseException | None = None  # one that belongs to no item
        self._task_loop: TaskLoop | None = None
        if any(isinstance(each, TaskStage) for each in stages):
            thread = WorkerThread(f"read-{name}", callsite, owner.lower(), may_block=True)
            self._task_loop = TaskLoop(None if in_async_for else thread, self.notify)
        for stage in stages:
            stage.run = self
        for before, after in itertools.pairwise(stages):
            before.downstream, after.upstream, after.input = after, before, before.output
        open_runs[id(self)] = self

    # For subclasses.

    def skip(self, error: BaseException) -> bool:
        """Under the lock: whether the run goes on without the item that raised `error`."""
        return False

    def _report_skipped(self) -> None:
        """Called by the consumer before it gets a result or the end."""

    def _deliver(self, value: Any) -> Any:
        """What the consumer gets for a result of the last stage, or `NOTHING`."""
        return value

    def _finish(self) -> None:
        """The consumer has had every result."""

    # The consumer's side.

    def start(self) -> None:
        with self._taking:
            self._advance(self._prefetch or 0)

    def take(self) -> Any:
        """The next result, `NOT_YET` or `END`. A failure is raised once, and ends the run."""
        with self._taking:
            try:
                while (value := self._take()) is NOTHING:
                    pass
            except (StopIteration, StopAsyncIteration) as error:
                self.close()
                raise never_silent(error, "on_error") from error
            except (Exception, SystemExit):
                self.close()
                raise
            except BaseException:  # Ctrl-C may have come halfway through a change
                self.close(AioflowError(f"this loop over a {self.owner} was interrupted"))
                raise
            return value

    def needs(self) -> list[Node]:
        """The instructions that the next result is waiting for."""
        return self.stages[-1].needs()

    def _take(self) -> Any:
        last = self.stages[-1]
        if not (last.output or last.ended or self.closed) and self._error is None:
            self._advance(max(self._prefetch or 0, 1))
        if not self.closed:
            with self.lock:
                value = last.pop()[0] if last.output else END if last.ended else NOT_YET
                error = last.error
                if self.closed:  # meanwhile, which is not the end of the results
                    value = NOT_YET
                last.update()
            self._report_skipped()
            if value is END:
                if error is not None:
                    try:
                        raise error
                    finally:
                        del error  # its traceback leads to this frame
                self._finish()
                self.close()
                return END
            if value is not NOT_YET:
                self.consumer.items += 1
                if self._error is None:
                    self._advance(self._prefetch or 0)
                return self._deliver(value)
        error, self._error = self._error, None
        if error is not None:
            raise error
        return END if self.closed else NOT_YET

    def _advance(self, ahead: int) -> None:
        """Undo a pause, and let the source get this far `ahead`."""
        if self.closed:
            return
        if self.paused or self.never_woken or self._prefetch is not None:
            with self.lock:
                resumes = self.paused or bool(self.never_woken)
                self.paused = self.closed
                while self.never_woken:
                    stage, number = self.never_woken.popleft()
                    stage.never_woke(number)
                if self._prefetch is not None:
                    self.stages[0].quota = self.consumer.items + ahead
                for each in self.stages if resumes else self.stages[:1]:
                    each.update()
        if self._task_loop is not None:
            self._task_loop.resume()
            if self.paused:  # meanwhile
                self._task_loop.pause()
        while self.for_consumer:
            self.for_consumer.popleft()()

    # The stages' side.

    def task_loop(self) -> TaskLoop:
        assert self._task_loop is not None
        return self._task_loop

    def was_paused_since(self, pauses: int) -> bool:
        return self.paused or self.pauses != pauses

    def notify(self, error: BaseException | None = None) -> None:
        """Wake the consumer. It gets `error` once no result is ready."""
        if error is not None and self._error is None and not self.closed:
            self._error = error
        while self.waiters:
            try:
                self.waiters.pop()()
            except IndexError:
                return

    def discard(self) -> None:
        """Under the lock, once it has closed."""
        for stage in self.stages:
            stage.discard()

    # The session's side, and the end.

    def pause(self) -> None:
        """Until the consumer next asks."""
        self.paused = True
        self.pauses += 1
        for stage in self.stages:
            stage.pause()
        if self._task_loop is not None:
            self._task_loop.pause()
        self.notify()

    def close(self, reason: BaseException | None = None) -> None:
        """It does not wait. Whoever asks for a result next gets `reason`, or else the end."""
        if open_runs.pop(id(self), None) is None:
            return
        self._error = reason
        self.closed = self.paused = True
        self.consumer.stop()
        for stage in self.stages:
            stage.meter.stop()
            self.ending += stage.close()
        if self._task_loop is not None:
            self.ending += self._task_loop.close(self.context)
        if self.lock.acquire(blocking=False):  # else the worker that has it does this
            try:
                self.discard()
            finally:
                self.lock.release()
        self.notify()

    def disown(self) -> None:
        """In a forked child."""
        self._taking = threading.RLock()
        self.closed = self.paused = True
        self._error = ForkError(
            f"this loop over a {self.owner} stayed with the parent; start a new one"
        )


def alive(registry: weakref.WeakValueDictionary[int, T]) -> list[T]:
    """Safe while other threads change it."""
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]


def _pause_all() -> None:
    for run in alive(open_runs):
        run.pause()
    for pool in alive(open_pools):
        pool.pause()


def _close_all() -> None:
    for run in alive(open_runs):
        run.close(ClosedError(f"a {run.owner} was read after the session closed at exit"))
    for pool in alive(open_pools):
        pool.close()


def _disown_all() -> None:
    registries: tuple[Any, ...] = open_runs, open_pools
    for registry in registries:
        for each in alive(registry):
            each.disown()
            # Never freed: that would run the parent's generators and close its event loop.
            never_free(each)
        registry.clear()


hooks.pause_background.append(_pause_all)
hooks.close_background.append(_close_all)
hooks.forked.append(_disown_all)
