"""A stage whose workers are threads. Each works, as one instruction, until it runs out of jobs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aioflow.data.engine.autoscale import Autoscaler
from aioflow.data.engine.sizes import size_of
from aioflow.data.engine.stage import NOTHING, UNLIMITED, Job, Limits, WorkerStage
from aioflow.data.engine.stats import Meter
from aioflow.data.engine.worker import Joinable, Stop
from aioflow.data.engine.worker_pool import WorkerPool
from aioflow.data.errors import Failed, Interrupted, WorkerError, failed
from aioflow.runtime import InstructionCancelled, Node
from aioflow.tensor import Tensor, block_until_ready

_END = object()


class Worker(NamedTuple):
    """What a stage's function is told. It raises `Interrupted` to have its item done again."""

    pool: WorkerPool
    number: int
    stop: Stop
    is_wanted: Callable[[], bool]  # false once the autoscaler would rather have it wait


class ThreadStage(WorkerStage):
    def __init__(
        self,
        name: str,
        function: Callable[[Any, Worker], Any],
        pool: WorkerPool,
        limits: Limits,
        *,
        kind: str = "threads",
        autoscaler: Autoscaler | None = None,
        **options: bool,
    ) -> None:
        super().__init__(Meter(name, kind, len(pool.threads)), limits, **options)
        self.pool = pool
        self.keeps_pool = False  # whether it outlives the run
        self._function = function
        self._autoscaler = autoscaler
        self._measures = limits != UNLIMITED

    def needs(self) -> list[Node]:
        if (number := self._next_worker()) is None:
            return super().needs()
        return self.pool.threads[number].instructions()

    def pause(self) -> None:
        self.pool.pause()

    def close(self) -> list[Joinable]:
        if self._autoscaler is not None:
            self._autoscaler.closed.set()
        if self.keeps_pool:
            return []
        self.pool.pause()
        for number in list(self._expanding):
            close = partial(self._close_generator, number)
            if self.run.inline:
                close()
            else:
                self.pool.threads[number].clean_up("close a generator", close, self.run.context)
        return self.pool.close()

    def _may_wake(self) -> bool:
        return not self.run.paused

    def _wake(self, number: int) -> None:
        run, thread, work = self.run, self.pool.threads[number], partial(self._work, number)
        if run.inline:
            run.for_consumer.append(partial(run.context.copy().run, work, lambda: run.closed))
            return
        thread.start(self.meter.name, work, run.context, partial(self._cut_short, number))
        if run.paused:  # meanwhile, and that may have missed this instruction
            thread.pause()

    def _cut_short(self, number: int, began: bool, error: BaseException | None) -> None:
        """This may be called under any lock, so it leaves the bookkeeping to the consumer."""
        if not began:
            self.run.never_woken.append((self, number))
        self.run.notify(error)

    def _work(self, number: int, stop: Stop) -> None:
        scaler = self._autoscaler
        is_wanted = _always if scaler is None else scaler.register(number)
        worker, job = Worker(self.pool, number, stop, is_wanted), None
        while True:
            may_claim = True
            if scaler is not None and not is_wanted():
                with self.run.lock:
                    self._hand_in(number, job)
                    self.update()
                job = None
                may_claim = scaler.wait_until_wanted(lambda: not stop() and self._has_work())
            if (job := self._exchange(number, job, may_claim and not stop())) is None:
                break
            self._step(job, worker)
        if self.run.closed:
            self._close_generator(number)

    def _has_work(self) -> bool:
        return not self.ended and bool(self._retries or (self.input and self._room() > 0))

    def _step(self, job: Job, worker: Worker) -> None:
        try:
            if not self._expands:
                value = self._function(job.item, worker)
                job.done = True
            else:
                if job.iterator is None:
                    job.iterator = iter(self._function(job.item, worker))
                if (value := next(job.iterator, _END)) is _END:
                    job.done, value = True, NOTHING
            if type(value) is Failed:
                job.result = self._fail(job, value.error, fatal=False), 0
            elif value is not NOTHING:
                job.result = value, _settle(value) if self._measures else 0
        except BaseException as error:
            # A reset that cancels also takes the tensor ops that the function was waiting for.
            stopped = isinstance(error, InstructionCancelled) and worker.stop()
            job.interrupted = (stopped or isinstance(error, Interrupted)) and job.iterator is None
            job.done = not job.interrupted
            if job.done:
                fatal = isinstance(error, WorkerError)
                job.result = self._fail(job, failed(error).error, fatal=fatal), 0

    def _close_generator(self, number: int) -> None:
        """So that its `finally` runs now, and on the thread that ran the rest."""
        job = self._expanding.pop(number, None)
        if job is not None and inspect.isgenerator(job.iterator) and not job.iterator.gi_running:
            job.iterator.close()


def _always() -> bool:
    return True


def _settle(value: Any) -> int:
    """Its size, once its tensors are computed: their time and failures belong to this stage."""
    tensors: list[Tensor] = []
    nbytes = size_of(value, tensors)
    for tensor in tensors:
        block_until_ready(tensor)
        nbytes += tensor.nbytes
    return nbytes
