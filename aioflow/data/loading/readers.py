"""Where batches come from: the indices of a dataset, or the items of an iterable, in turn."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aioflow.data import randomness
from aioflow.data.engine.stage import NOTHING
from aioflow.data.errors import blame, failed, short_repr
from aioflow.data.loading.batch import Batch, Plan
from aioflow.data.loading.datasets import Dataset
from aioflow.data.loading.sampler import Cursor
from aioflow.data.randomness import ORDER, READ, ShuffleBuffer

_TIME_SLICE = 0.001  # seconds after which a reader lets its worker see whether it is to stop


def batches_of_indices(plan: Plan, start: int) -> Iterator[Batch]:
    length, size = plan.length, plan.split.round_size
    assert length is not None
    for first in range(start, length, size):
        if first + size <= length or not plan.split.drop_last:
            yield Batch(plan, range(first, min(first + size, length)))


class IterableReader:
    """Every rank reads all items. A resumed epoch reads again, and drops, those it has had, unless
    the iterable can be given its own state. Used by one worker."""

    def __init__(
        self, plan: Plan, cursor: Cursor, source: Dataset, shuffle_buffer: int, gives_indices: bool
    ) -> None:
        """If it `gives_indices`, the source is a batch sampler."""
        self._plan, self._source = plan, source
        self._gives_indices = gives_indices
        self._buffer: ShuffleBuffer[Any] | None = None
        if shuffle_buffer:
            self._buffer = ShuffleBuffer(shuffle_buffer, plan.key.sequence(ORDER))
        self._stateful = source.has_state and not shuffle_buffer  # its state omits the buffer
        self._state = cursor.source_state if self._stateful else None
        self._stood_at: set[str] | None = set()  # its first states, until one shows its progress
        self._start = cursor.position  # of the round that is being read
        self._read = self._position = self._state["position"] if self._state else 0
        self._first_read = self._read + 1
        self._items: list[Any] = []
        self._slice_end = 0.0

    def batches(self, *_: object) -> Iterator[Any]:
        iterator = None
        try:
            with self._naming_failures():
                iterator = iter(self._open())
                for item in iterator:
                    if (batch := self._next(item)) is not None:
                        yield batch
                        self._seed_next_item()
            yield from self._rest()
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()

    async def abatches(self, *_: object) -> AsyncIterator[Any]:
        iterator = None
        try:
            with self._naming_failures():
                iterator = aiter(self._open())
                async for item in iterator:
                    if (batch := self._next(item)) is not None:
                        yield batch
            for batch in self._rest():
                yield batch
        finally:
            if inspect.isasyncgen(iterator):
                await iterator.aclose()

    def _seed_next_item(self) -> None:
        """Also after a `yield`, since a thread has a new context each time it wakes."""
        randomness.current.set((self._plan.key, READ, self._read))

    def _open(self) -> Any:
        self._seed_next_item()
        if self._state is not None:
            self._source.given.load_state_dict(copy.deepcopy(self._state["state"]))
        self._note_early_state()
        return self._source.begin()

    def _note_early_state(self) -> None:
        if self._stateful and self._stood_at is not None:
            with contextlib.suppress(Exception):  # it may have none until it has begun
                self._stood_at.add(repr(self._source.given.state_dict()))

    def _save_state(self) -> None:
        """Unless it has not changed, as one that holds only an epoch: then items are counted."""
        try:
            state = self._source.given.state_dict()
        except NotImplementedError:
            return
        if self._stood_at is None or repr(state) not in self._stood_at:
            self._stood_at = None
            self._state = {"position": self._position, "state": copy.deepcopy(state)}

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            doing = f"reading item {self._read} of {self._source.name}"
            blame(failed(error).error, doing, sample_index=self._read)
            raise

    def _next(self, item: Any) -> Any:
        """The batch that `item` completes; else `NOTHING` if the worker is due a turn, or None."""
        if self._gives_indices:
            item = _checked_indices(item)
        self._read += 1
        self._seed_next_item()
        batch = None
        for each in (item,) if self._buffer is None else self._buffer.push(item):
            batch = self._add(each)
        if batch is not None and self._stateful:
            self._save_state()
            batch.source_state = self._state
        elif self._read == self._first_read:  # `__iter__` itself may have changed its state
            self._note_early_state()
        if batch is None and (now := time.monotonic()) > self._slice_end:
            batch, self._slice_end = NOTHING, now + _TIME_SLICE
        return batch

    def _add(self, item: Any) -> Batch | None:
        self._position += 1
        if self._position <= self._start:
            return None
        split, items = self._plan.split, self._items
        own = len(items) % split.world_size == split.rank
        # Another rank's item may have to stand in, for skipped ones or in a short last round.
        wanted = own or self._plan.skips or len(items) < split.world_size
        items.append(item if wanted else None)
        return self._end_round() if len(items) == split.round_size else None

    def _end_round(self) -> Batch:
        positions, items = range(self._start, self._position), self._items
        self._start, self._items = self._position, []
        if not self._gives_indices:
            return Batch(self._plan, positions, items)
        own = self._plan.split.share(positions)
        indices = items[own[0] - positions.start] if own else []
        spares = [index for each in items if each for index in each]
        return Batch(self._plan, positions, indices=indices, spares=spares)

    def _rest(self) -> Iterator[Batch]:
        if self._buffer is not None:
            yield from filter(None, map(self._add, self._buffer.flush()))
        if self._position < self._start:
            raise ValueError(
                f"Loader: the state resumes at item {self._start}, but {self._source.name} "
                f"ended after {self._position}"
            )
        if self._items and not self._plan.split.drop_last:
            batch = self._end_round()
            batch.source_state = self._state  # an iterable that has ended may have rewound its own
            yield batch


def _checked_indices(batch: Any) -> list[int]:
    """An empty batch would leave its rank a batch short."""
    wanted = "Loader: a batch_sampler gives lists of one or more indices from 0 up"
    try:
        indices = [*map(operator.index, batch)]
    except TypeError as error:
        raise TypeError(f"{wanted}, not {short_repr(batch)}") from error
    if not indices or min(indices) < 0:
        raise ValueError(f"{wanted}, not {short_repr(indices)}")
    return indices
