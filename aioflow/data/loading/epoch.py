"""One epoch as a run of the engine: read batches, split them into shares, fill them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from aioflow.data.engine.autoscale import Autoscaler
from aioflow.data.engine.run import Run, alive, open_runs
from aioflow.data.engine.stage import NOTHING, UNLIMITED, Entry, InlineStage, Stage
from aioflow.data.engine.stats import Meter
from aioflow.data.engine.tasks import TaskStage
from aioflow.data.engine.threads import ThreadStage, Worker
from aioflow.data.engine.worker import Stop
from aioflow.data.engine.worker_pool import WorkerPool
from aioflow.data.errors import Failed
from aioflow.data.loading.batch import Batch, Plan, Share
from aioflow.data.loading.fetcher import AsyncFetcher, Task
from aioflow.data.loading.readers import IterableReader, batches_of_indices
from aioflow.data.loading.sampler import Cursor
from aioflow.runtime import InstructionCancelled, get_options, hooks, locate, type_name

# Skipping most samples gets a warning, once they are this many. An epoch may never end.
_SKIPS_SO_FAR = 100
_SKIPS_AT_THE_END = 10  # or all of a shorter epoch


class Settings(NamedTuple):
    """What all the epochs of a loader have in common."""

    workers: int
    prefetch: int
    on_error: Callable[[int, Any], object] | None
    async_fetcher: AsyncFetcher | None
    keep_pool: Callable[[WorkerPool], object] | None  # is given the pool after a whole epoch


class Epoch(Run):
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        cursor: Cursor,
        pool: WorkerPool,
        new_reader: Callable[[Plan, Cursor], IterableReader] | None,
        *,
        reads_async: bool,
        in_async_for: bool,
    ) -> None:
        """With no reader, it goes through the dataset's indices."""
        if settings.async_fetcher is not None:
            plan = plan._replace(prepare=self._prepare)
        self._plan, self._settings, self._cursor = plan, settings, cursor
        self._samples = self._skips = 0  # in this loop, whereas the cursor may be a resumed one
        self._warned = False
        self._first_failure = ""
        size = len(pool.threads)
        scaler = None if pool.has_processes else Autoscaler(get_options().cores)
        self._load = ThreadStage(f"load {plan.name}", _fill, pool, UNLIMITED, autoscaler=scaler)

        def split(entry: Entry) -> list[Entry]:
            return [(share, 0, entry[2]) for share in entry[0].shares(size)]

        stages = [
            self._source(new_reader, reads_async),
            InlineStage(Meter("split", "inline", 1), UNLIMITED, split),
            *self._async_stages(size),
            self._load,
        ]
        has_tasks = reads_async or settings.async_fetcher is not None
        super().__init__(
            "Loader",
            plan.name,
            plan.output.callsite,
            stages,
            in_async_for=in_async_for,
            inline=not (settings.workers or in_async_for or has_tasks),
            prefetch=settings.prefetch,
        )

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "epoch": self._plan.key.epoch,
            "batches": self.consumer.items,
            "ready": len(self._load.output),
            "waited_seconds": self.consumer.read().starved_seconds,
            "skipped": self._cursor.skipped,
            "workers": 0 if self.inline else max(self._settings.workers, 1),
            "processes": len(self._load.pool.pids()),
            "made_at": locate(self.callsite),
        }

    def _source(
        self, new_reader: Callable[[Plan, Cursor], IterableReader] | None, reads_async: bool
    ) -> Stage:
        plan, name = self._plan, f"read {self._plan.name}"
        if new_reader is None:
            batches = batches_of_indices(plan, self._cursor.position)
            entries = ((batch, 0, (0, None)) for batch in batches)
            return InlineStage(Meter(name, "inline", 1), UNLIMITED, lambda _: entries)
        reader = new_reader(plan, self._cursor)
        if reads_async:
            return TaskStage(name, reader.abatches, 1, UNLIMITED, expands=True)
        # On a thread of its own, so that an iterable which blocks holds up no batch before it.
        pool = WorkerPool(f"read-{plan.name}", plan.output.callsite, "loader", 1, may_block=True)
        return ThreadStage(name, reader.batches, pool, UNLIMITED, expands=True)

    def _async_stages(self, threads: int) -> list[Stage]:
        fetcher, plan = self._settings.async_fetcher, self._plan
        if fetcher is None:
            return []

        def keep(share: Share, item: Any) -> None:
            if type(item) is Failed and isinstance(item.error, InstructionCancelled):
                raise item.error  # the engine tries again if a reset caused it
            share.batch.prepared[share.rows[0]] = item

        def read(share: Share, _: Worker) -> Share:
            if share.batch.size:
                keep(share, fetcher.read(plan.key, *share.batch.task(share.rows[0])))
            return share

        async def load(share: Share) -> Share:
            if share.batch.size:
                keep(share, await fetcher.load(plan.key, *share.batch.task(share.rows[0])))
            return share

        tasks = max(self._settings.workers, 1)
        stages: list[Stage] = [TaskStage(f"await {plan.name}", load, tasks, UNLIMITED)]
        if fetcher.blocking_dataset is not None:
            pool = WorkerPool(f"read-{plan.name}", plan.output.callsite, "loader", threads)
            stages.insert(0, ThreadStage(f"read {plan.name}", read, pool, UNLIMITED))
        return stages

    def _prepare(self, task: Task, stop: Stop) -> Any:
        fetcher, key = self._settings.async_fetcher, self._plan.key
        assert fetcher is not None
        return self.task_loop().block_on(fetcher.load(key, task[0], fetcher.read(key, *task)), stop)

    def _deliver(self, value: Any) -> Any:
        batch: Batch = value
        cursor, on_error = self._cursor, self._settings.on_error
        if batch.error is not None:
            try:
                raise batch.error
            finally:
                batch.error = None  # its traceback leads back here
        self._samples += batch.size
        self._skips += len(batch.skipped)
        while batch.skipped:
            index, error = batch.skipped.pop(0)
            cursor.skipped += 1
            if on_error is not None:
                on_error(index, error)
            elif not self._first_failure:
                self._first_failure = f"sample {index} raised {type_name(error)}: {error}"
        if self._skips >= _SKIPS_SO_FAR:
            self._warn_if_most_fail()
        # No call from here on, so Ctrl-C cannot count a batch that it keeps from the caller.
        value, batch.value = batch.value, NOTHING
        cursor.position, cursor.source_state = batch.end, batch.source_state
        return value

    def _finish(self) -> None:
        self._cursor.finished = True
        if self._skips >= min(self._samples, _SKIPS_AT_THE_END):
            self._warn_if_most_fail()
        if self._settings.keep_pool is not None:
            self._load.keeps_pool = True
            self._settings.keep_pool(self._load.pool)

    def _warn_if_most_fail(self) -> None:
        """Unless a function has been told of each."""
        if self._first_failure and 2 * self._skips > self._samples and not self._warned:
            self._warned = True
            warnings.warn(
                f"the Loader of {self.name} made at {locate(self.callsite)} has skipped "
                f"{self._skips} of its {self._samples} samples so far; {self._first_failure}",
                RuntimeWarning,
                stacklevel=1,
            )


def _fill(share: Share, worker: Worker) -> Any:
    return share.batch.fill(share.rows, worker)


hooks.activities["loaders"] = lambda: [
    run.describe() for run in alive(open_runs) if isinstance(run, Epoch)
]
