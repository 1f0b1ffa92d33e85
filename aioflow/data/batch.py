"""One batch, which all workers fill together: the oldest is ready as soon as it can be."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from aioflow.data import randomness
from aioflow.data.collation import Listed, Rows
from aioflow.data.errors import Interrupted
from aioflow.data.order import Split
from aioflow.data.randomness import BATCH, EpochKey
from aioflow.data.recipe import Failed, Source, Stop, Task, blame, without_our_frames
from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.runtime import (
    Callsite,
    InstructionCancelled,
    add_note,
    issue_unthrottled,
    prepare_background,
    result_of,
)
from aioflow.tensor import Tensor, adopt

NOTHING = object()  # the value of a batch whose samples were all skipped
_FINISH = -1  # claimed like a row, once all rows are in


class Plan(NamedTuple):
    """What all the batches of an epoch have in common."""

    name: str
    origin: Callsite
    key: EpochKey
    split: Split
    length: int | None  # of an indexable dataset
    index_at: Callable[[int], int]
    collate: Callable[[list[Any]], Any] | None
    device: Device
    skips: bool


class Batch:
    """Shared without a lock: a row is claimed and counted by single operations on deques."""

    def __init__(self, plan: Plan, positions: range, items: Sequence[Any] | None = None) -> None:
        """`positions` are those of the round, and `items` what an iterable gave there."""
        self.end = positions.stop
        self.ready = False
        self.value: Any = NOTHING
        self.error: BaseException | None = None
        self.skipped: list[tuple[int, BaseException]] = []
        self._plan = plan
        self._round = positions
        self._own = plan.split.share(positions)
        self._items = items
        self.unclaimed = deque(range(len(self._own)))
        self._countdown = deque(range(len(self._own)))
        self._failures: dict[int, BaseException] = {}
        self._collator: Rows | Listed | None = (
            Listed(plan.collate, plan.device) if plan.collate else Rows(len(self._own), plan.device)
        )

    def work(self, source: Source, stop: Stop, may_claim: Callable[[], bool]) -> None:
        """Load rows until none is unclaimed. `may_claim` can wait, so finishing does not ask it."""
        key, own, portion = self._plan.key, self._own, source.portion(len(self._own))
        while (not self._countdown or may_claim()) and not stop():
            if not (rows := self._claim(portion)):
                return
            try:
                if rows[0] == _FINISH:
                    self._finish(source, stop)
                    return
                outcomes = source.load_all(key, [self._task(own[row]) for row in rows], stop)
            except Interrupted:
                self.unclaimed.extendleft(reversed(rows))
                raise
            while outcomes:
                self._place(rows.pop(), outcomes.pop())

    def release(self) -> None:
        """A failure's traceback leads back here, and must not keep the arrays alive."""
        self.value, self.error, self.skipped = NOTHING, None, []

    def _claim(self, most: int) -> list[int]:
        rows: list[int] = []
        try:
            while len(rows) < most:
                rows.append(self.unclaimed.popleft())
        except IndexError:
            pass
        return rows

    def _task(self, position: int) -> Task:
        item = None if self._items is None else self._items[position - self._round.start]
        return self._plan.index_at(position), item

    def _place(self, row: int, outcome: Any) -> None:
        settled = 1
        if type(outcome) is Failed:
            self._failures[row] = outcome.error
            if not self._may_skip(outcome.error):  # earlier rows are claimed, and later ones moot
                settled += len(self._claim(len(self._own)))
        else:
            assert self._collator is not None
            self._collator.put(row, outcome)
        for _ in range(settled):
            if self._countdown.pop() == 0:
                self.unclaimed.append(_FINISH)

    def _may_skip(self, error: BaseException) -> bool:
        return self._plan.skips and isinstance(error, Exception)

    def _finish(self, source: Source, stop: Stop) -> None:
        indices = dict(enumerate(map(self._plan.index_at, self._own)))
        skipped = []
        for row, error in sorted(self._failures.items()):
            index = indices.pop(row)
            blamed = blame(error, f"loading sample {index} of {self._plan.name}", index)
            if not self._may_skip(error):
                self.error = blamed
                break
            skipped.append((index, blamed))
        if not indices and self.error is None and self._plan.split.world_size > 1:
            indices = self._stand_in(source, stop)
            if not indices:
                self.error = skipped[0][1]
                add_note(self.error, "It is not skipped, as this rank would be a batch short.")
        if indices and self.error is None:
            self._collate(indices, stop)
        self.skipped = skipped if self.error is None else []
        self._collator, self._items, self._failures = None, None, {}
        self.ready = True

    def _stand_in(self, source: Source, stop: Stop) -> dict[int, int]:
        """Every rank must have a batch in each round: take the next sample that loads."""
        assert self._collator is not None
        length, start = self._plan.length, self._round.start
        spares: Iterable[int] = self._round
        if length is not None:
            spares = ((start + step) % length for step in range(length))
        for position in spares:
            if stop():
                raise Interrupted
            if position not in self._own:
                task = self._task(position)
                (outcome,) = source.load_all(self._plan.key, [task], stop)
                if type(outcome) is not Failed:
                    self._collator.put(0, outcome)
                    return {0: task[0]}
        return {}

    def _collate(self, indices: dict[int, int], stop: Stop) -> None:
        assert self._collator is not None
        plan, first = self._plan, next(iter(indices.values()))
        outer = randomness.current.set((plan.key, BATCH, first))
        try:
            arrays, build = self._collator.collate(indices)
            self.value = build(_as_tensors(arrays, plan))
        except BaseException as error:
            if isinstance(error, InstructionCancelled) and stop():
                raise Interrupted from None
            doing = f"collating the batch of {plan.name} that begins with sample {first}"
            self.error = blame(without_our_frames(error), doing)
        finally:
            randomness.current.reset(outer)


class Ending(NamedTuple):
    """Follows the last batch."""

    error: BaseException | None = None


def _as_tensors(arrays: list[Array], plan: Plan) -> list[Tensor]:
    """Finished tensors, so that nothing which is cancelled later can spoil a batch."""
    if plan.device is not CPU and arrays:
        gpu: Any = plan.device
        hosts = arrays
        upload = prepare_background(
            "upload", lambda: [*map(gpu._upload, hosts)], gpu._upload_queue, plan.origin, Context()
        )
        issue_unthrottled(upload)
        arrays = result_of(upload)
    return [adopt(each, plan.device) for each in arrays]
