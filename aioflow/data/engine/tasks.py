"""A stage whose workers are asyncio tasks, and the event loop that they run on."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from aioflow._platform import running_loop
from aioflow.data.engine.sizes import size_of
from aioflow.data.engine.stage import NOTHING, UNLIMITED, Job, Limits, WorkerStage
from aioflow.data.engine.stats import Meter
from aioflow.data.engine.worker import Joinable, Stop, WorkerThread
from aioflow.data.errors import Interrupted, failed
from aioflow.runtime import (
    AioflowError,
    InstructionCancelled,
    Node,
    awaited_nodes,
    hooks,
    new_queue,
    prepare_background,
)
from aioflow.tensor import Tensor

_TIME_SLICE = 0.001  # seconds after which a worker that never has to wait lets other tasks run
_POLL_PERIOD = 0.05
_END = object()


class TaskLoop:
    """The consumer's loop, to which clients and queues may be tied, or under `for` one of its own.

    That one is not a stream's, since a reset would end such a loop and the tasks on it.
    """

    def __init__(
        self, thread: WorkerThread | None, notify: Callable[[BaseException | None], None]
    ) -> None:
        self._thread, self._notify = thread, notify
        self._loop = None if thread is None else asyncio.new_event_loop()
        self._early: list[Callable[[], object]] = []  # from before the consumer's loop was known
        self._tasks: list[asyncio.Task[None]] = []  # replaced whole, on the loop
        self._driven = False

    def resume(self) -> None:
        """Called by the consumer each time it asks."""
        if self._loop is None and (loop := running_loop()) is not None:
            self._loop = loop
            while self._early:
                loop.call_soon(self._early.pop(0))
        if self._thread is not None and not self._driven:
            self._driven = True
            self._thread.start("run coroutines", self._drive, Context(), self._stopped)

    def call(self, callback: Callable[[], object]) -> bool:
        """Have it called on the loop; False if that has closed."""
        if self._loop is None:
            self._early.append(callback)
        elif self._loop is running_loop():
            self._loop.call_soon(callback)
        else:
            try:
                self._loop.call_soon_threadsafe(callback)
            except RuntimeError:
                return False
        return True

    def spawn(self, work: Coroutine[Any, Any, None], name: str, context: Context) -> Any:
        """On the loop. Not by `create_task`, whose factory might run it at once."""
        task = asyncio.Task(work, name=name, context=context)
        self._tasks = [*(each for each in self._tasks if not each.done()), task]
        return task

    def block_on(self, work: Coroutine[Any, Any, Any], stop: Stop) -> Any:
        """For a worker thread."""
        assert self._loop is not None
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not stop():
            with contextlib.suppress(TimeoutError):
                future.exception(_POLL_PERIOD)
                break
        if future.cancel():
            raise Interrupted
        return future.result()

    def pause(self) -> None:
        if self._thread is not None and self._loop is not None:
            self._thread.pause()
            self.call(self._loop.stop)

    def close(self, context: Context) -> list[Joinable]:
        self.pause()
        self.call(self._cancel_tasks)
        if self._thread is None:
            return [self]
        self._thread.clean_up("close an event loop", self._close_loop, context)
        return self._thread.close()

    def join(self, timeout: float) -> bool:
        """It cannot block: the tasks may need this very thread."""
        return all(task.done() for task in self._tasks)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _drive(self, stop: Stop) -> None:
        assert self._loop is not None
        while not stop():
            self._loop.run_forever()

    def _stopped(self, began: bool, error: BaseException | None) -> None:
        self._driven = False
        self._notify(error)

    def _close_loop(self) -> None:
        loop = self._loop
        assert loop is not None

        async def wind_up() -> None:
            remaining = asyncio.all_tasks() - {asyncio.current_task()}
            for task in remaining.difference(self._tasks):
                task.cancel()
            await asyncio.gather(*remaining, return_exceptions=True)
            await loop.shutdown_asyncgens()
            await loop.shutdown_default_executor()

        with contextlib.closing(loop):
            winding = loop.create_task(wind_up())
            winding.add_done_callback(lambda _: loop.stop())
            while not winding.done():  # a pause may have left a `stop` in its queue
                loop.run_forever()


class TaskStage(WorkerStage):
    """A worker keeps its task from item to item, since a generator may be tied to its task."""

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        concurrency: int,
        limits: Limits,
        **options: bool,
    ) -> None:
        super().__init__(Meter(name, "tasks", concurrency), limits, **options)
        self._function = function
        self._measures = limits != UNLIMITED
        self._workers: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}  # set on the loop
        self._trace_track = new_queue(name)  # only names the stage's spans; it gets no thread

    def needs(self) -> list[Node]:
        if (number := self._next_worker()) is None:
            return super().needs()
        worker = self._workers.get(number)
        return [] if worker is None else awaited_nodes(worker[0])

    def _wake(self, number: int) -> None:
        if not self.run.task_loop().call(partial(self._wake_on_loop, number)):
            self._task_ended()

    def _wake_on_loop(self, number: int) -> None:
        if number in self._workers:
            self._workers[number][1].set()
        elif not self.run.closed:
            name, woken = f"aioflow-{self.meter.name.replace(' ', '-')}", asyncio.Event()
            task = self.run.task_loop().spawn(
                self._work(number, woken), name, self.run.context.copy()
            )
            task.add_done_callback(self._task_ended)
            self._workers[number] = task, woken

    def _task_ended(self, task: asyncio.Task[None] | None = None) -> None:
        retired = task is not None and not task.cancelled() and task.exception() is None
        if not (self.ended or retired):
            cause = "its task was cancelled, or its event loop has ended"
            self.run.notify(AioflowError(f"stage {self.meter.name!r} cannot go on: {cause}"))

    async def _work(self, number: int, woken: asyncio.Event) -> None:
        task, job = asyncio.current_task(), None
        assert task is not None
        slice_end = monotonic() + _TIME_SLICE
        try:
            while not (task.cancelling() and self.run.closed):  # even if the function swallows that
                if (job := self._exchange(number, job, True)) is None:
                    await woken.wait()
                    woken.clear()
                    continue
                began = monotonic()
                await self._step(job, task)
                if hooks.tracer is not None:
                    self._trace(began)
                # Before Python 3.13, a TaskGroup that fails leaves its task marked as cancelling.
                # That cannot be told from a swallowed cancellation, so a new task takes over.
                if task.cancelling() and (job.done or job.interrupted):
                    del self._workers[number]
                    self._exchange(number, job, False)
                    return
                if began > slice_end:
                    await asyncio.sleep(0)
                    slice_end = monotonic() + _TIME_SLICE
        finally:
            job = self._expanding.pop(number, None)
            if job and inspect.isasyncgen(job.iterator) and not job.iterator.ag_running:
                await job.iterator.aclose()

    async def _step(self, job: Job, task: asyncio.Task[Any]) -> None:
        pauses = self.run.pauses
        try:
            if not self._expands:
                value = await self._function(job.item)
                job.done = True
            else:
                if job.iterator is None:
                    job.iterator = await _as_async_iterator(self._function(job.item))
                if (value := await anext(job.iterator, _END)) is _END:
                    job.done, value = True, NOTHING
            if value is not NOTHING:
                tensors: list[Tensor] = []
                nbytes = size_of(value, tensors) if self._measures else 0
                for tensor in tensors:  # their time and failures belong to this stage
                    await tensor.ready()
                    nbytes += tensor.nbytes
                job.result = value, nbytes
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling() and (self.run.closed or isinstance(error, asyncio.CancelledError)):
                raise asyncio.CancelledError from None
            # A reset that cancels also takes the tensor ops that the function was waiting for.
            reset = isinstance(error, InstructionCancelled) and self.run.was_paused_since(pauses)
            job.interrupted = (reset or isinstance(error, Interrupted)) and job.iterator is None
            job.done = not job.interrupted
            if job.done:
                job.result = self._fail(job, failed(error).error, fatal=False), 0

    def _trace(self, began: float) -> None:
        span = prepare_background(
            self.meter.name, lambda: None, self._trace_track, self.run.callsite, Context()
        )
        if (tracer := hooks.tracer) is not None:
            tracer(span, None, None, began, monotonic())


async def _as_async_iterator(returned: Any) -> AsyncIterator[Any]:
    async def each_of(values: Iterable[Any]) -> AsyncIterator[Any]:
        for value in values:
            yield value

    values = returned if isinstance(returned, AsyncIterable) else await returned
    return aiter(values) if isinstance(values, AsyncIterable) else each_of(values)
