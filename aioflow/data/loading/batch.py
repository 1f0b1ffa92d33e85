"""One batch, which all workers fill together: the oldest is ready as soon as it can be."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from aioflow.data import randomness
from aioflow.data.collation import Listed, Output, Rows
from aioflow.data.engine.stage import NOTHING
from aioflow.data.engine.threads import Worker
from aioflow.data.engine.worker import Stop
from aioflow.data.errors import Failed, Interrupted, blame, failed, short_repr
from aioflow.data.loading.fetcher import Fetcher, Task
from aioflow.data.loading.sampler import Split
from aioflow.data.randomness import BATCH, EpochKey
from aioflow.runtime import InstructionCancelled, add_note

_FINISH = -1  # claimed like a row, once all rows are in
_A_BATCH_SHORT = "It is not skipped, as this rank would be a batch short. even=False allows that."


class Plan(NamedTuple):
    """What all the batches of an epoch have in common."""

    name: str
    key: EpochKey
    split: Split
    length: int | None  # of an indexable dataset
    index_at: Callable[[int], int]
    fetcher: Fetcher
    collate: Callable[[list[Any]], Any] | None
    output: Output
    skips: bool
    prepare: Callable[[Task, Stop], Any] | None = None  # does a task's async steps, blocking


class Batch:
    """Shared without a lock: a row is claimed and counted by single operations on deques."""

    def __init__(
        self,
        plan: Plan,
        positions: range,
        items: Sequence[Any] | None = None,
        indices: Sequence[int] | None = None,
        spares: Sequence[int] | None = None,
    ) -> None:
        """`positions` are those of the round, and `items` what an iterable gave there. A batch
        sampler chose `indices` for this rank, and `spares` for all: no others may stand in."""
        self.end = positions.stop
        self.source_state: dict[str, Any] | None = None
        self.value: Any = NOTHING  # it stays so if all samples are skipped
        self.error: BaseException | None = None
        self.skipped: list[tuple[int, BaseException]] = []
        self.prepared: dict[int, Any] = {}  # by row: its item after the stages before `fill`
        self._plan = plan
        self._round = positions
        self._own = plan.split.share(positions) if indices is None else indices
        self.size = len(self._own)
        self._items = items
        self._spares = spares if items is None else positions
        self._countdown = deque(range(self.size))
        self._failures: dict[int, BaseException] = {}
        device = plan.output.device
        self._collator: Rows | Listed | None = (
            Listed(plan.collate, device) if plan.collate else Rows(self.size, device)
        )

    def shares(self, workers: int) -> list[Share]:
        """One for each worker that can help. They claim rows from the same queue."""
        if self._plan.prepare is not None and self.size:
            return [Share(self, deque([row])) for row in range(self.size)]
        count = 1 if self._plan.fetcher.in_bulk else max(min(workers, self.size), 1)
        return [Share(self, deque(range(self.size) or [_FINISH]))] * count

    def task(self, row: int) -> Task:
        index, item = self._task_at(self._own[row])
        return index, self.prepared.get(row, item)

    def fill(self, unclaimed: deque[int], worker: Worker) -> Any:
        """Load rows until none is unclaimed. The worker that completes the batch returns it."""
        plan, pool, stop = self._plan, worker.pool, worker.stop
        if pool.has_processes and unclaimed:
            pool.process(worker.number, stop)  # it takes a while to start, so claim nothing yet
        portion = -(-self.size // len(pool.threads)) if pool.has_processes else 1
        portion = max(self.size if plan.fetcher.in_bulk else portion, 1)
        while rows := _claim(unclaimed, portion):
            try:
                if rows[0] == _FINISH:
                    self._finish(worker)
                    return self
                for outcome in self._load([*map(self.task, rows)], worker):
                    if type(outcome) is Failed:
                        _check_not_reset(outcome.error, stop)
                    self._place(rows.pop(0), outcome, unclaimed)
                outcome = None  # a failure's traceback leads to this frame
            except Interrupted:
                unclaimed.extendleft(reversed(rows))
                raise
            if unclaimed and (stop() or (self._countdown and not worker.is_wanted())):
                raise Interrupted
        return NOTHING

    def _task_at(self, position: int) -> Task:
        item = None if self._items is None else self._items[position - self._round.start]
        return self._plan.index_at(position), item

    def _load(self, tasks: list[Task], worker: Worker) -> Iterable[Any]:
        plan = self._plan
        if type(tasks[0][1]) is Failed:  # in an earlier stage, whose shares have one row
            return [tasks[0][1]]
        if worker.pool.has_processes:
            indices = ", ".join(str(index) for index, _ in tasks)
            doing = f"while loading sample{'s' * (len(tasks) > 1)} {indices} of {plan.name}"
            process = worker.pool.process(worker.number, worker.stop)
            return process.call((plan.key, tasks, True), worker.stop, lambda: doing)
        if plan.fetcher.in_bulk:
            return plan.fetcher.load_each(plan.key, tasks, False)
        return [plan.fetcher.load(plan.key, *tasks[0])]

    def _place(self, row: int, outcome: Any, unclaimed: deque[int]) -> None:
        settled = 1
        if type(outcome) is Failed:
            self._failures[row] = outcome.error
            if not self._may_skip(outcome.error):  # earlier rows are claimed, and later ones moot
                settled += len(_claim(unclaimed, self.size))
        else:
            assert self._collator is not None
            self._collator.put(row, outcome)
        for _ in range(settled):
            if self._countdown.pop() == 0:
                unclaimed.append(_FINISH)

    def _may_skip(self, error: BaseException) -> bool:
        return self._plan.skips and isinstance(error, Exception)

    def _finish(self, worker: Worker) -> None:
        indices = dict(enumerate(map(self._plan.index_at, self._own)))
        failures = self._failures
        if self._plan.skips and isinstance(self._collator, Rows):
            loaded = {row: index for row, index in indices.items() if row not in failures}
            failures = failures | self._collator.misfits(loaded)
        skipped = []
        for row, error in sorted(failures.items()):
            del indices[row]
            index, blamed = self._blame(row, error)
            if not self._may_skip(error):
                self.error = blamed
                break
            skipped.append((index, blamed))
        if skipped and not indices and self.error is None and self._plan.split.pads:
            indices = self._substitute(worker)
            if not indices:
                self.error = skipped[0][1]
                add_note(self.error, _A_BATCH_SHORT)
        if indices and self.error is None:
            self._collate(indices, worker.stop)
        self.skipped = skipped if self.error is None else []
        self._collator, self._items, self._failures, self.prepared = None, None, {}, {}

    def _blame(self, row: int, error: BaseException) -> tuple[int, BaseException]:
        index, item = self._task_at(self._own[row])
        doing = f"loading sample {index} of {self._plan.name}"
        if self._items is None:
            return index, blame(error, doing, sample_index=index)
        return index, blame(error, f"{doing}, {short_repr(item)}", sample_index=index, item=item)

    def _substitute(self, worker: Worker) -> dict[int, int]:
        """Every rank must have a batch in each round: take the next sample that loads."""
        assert self._collator is not None
        for position in self._spare_positions():
            if worker.stop():
                raise Interrupted
            index, item = task = self._task_at(position)
            if self._plan.prepare is not None:
                item = self._plan.prepare(task, worker.stop)
            (outcome,) = self._load([(index, item)], worker)
            if type(outcome) is not Failed:
                self._collator.put(0, outcome)
                return {0: index}
        return {}

    def _spare_positions(self) -> Iterator[int]:
        spares: Iterable[int] | None = self._spares
        if spares is None:  # any sample will do
            length, start = self._plan.length or 0, self._round.start
            spares = ((start + n) % length for n in range(length))
        return (position for position in spares if position not in self._own)

    def _collate(self, indices: dict[int, int], stop: Stop) -> None:
        assert self._collator is not None
        plan, first = self._plan, next(iter(indices.values()))
        outer = randomness.current.set((plan.key, BATCH, first))
        try:
            self.value = plan.output.build(self._collator.collate(indices))
        except BaseException as error:
            _check_not_reset(error, stop)
            doing = f"collating the batch of {plan.name} that begins with sample {first}"
            self.error = blame(failed(error).error, doing)
        finally:
            randomness.current.reset(outer)


class Share(NamedTuple):
    """What passes through the loader's stages: a batch, and the rows to help with."""

    batch: Batch
    rows: deque[int]


def _claim(unclaimed: deque[int], most: int) -> list[int]:
    rows: list[int] = []
    try:
        while len(rows) < most:
            rows.append(unclaimed.popleft())
    except IndexError:
        pass
    return rows


def _check_not_reset(error: BaseException, stop: Stop) -> None:
    """A reset that cancels also takes the tensor ops that the dataset was waiting for."""
    if isinstance(error, InstructionCancelled) and stop():
        raise Interrupted from None
