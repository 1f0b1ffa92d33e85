"""Loading samples: the same code in a thread and in a worker process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aioflow.data import randomness, samples
from aioflow.data.arguments import refuse_coroutine
from aioflow.data.errors import Failed, failed
from aioflow.data.randomness import READ, SAMPLE, EpochKey

Task = tuple[int, Any]  # a sample's index, and the item if an iterable or an earlier stage gave it


class BulkReader:
    """Reads a batch by `__getitems__`, unless that draws random numbers: they would depend on the
    batch, and not on each sample's index alone."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._draws = False  # any worker may set it

    def read(self, key: EpochKey, tasks: list[Task], in_process: bool) -> list[Any] | None:
        """None if they are to be loaded one by one, which also finds the sample that fails."""
        if self._draws:
            return None
        indices, items = [index for index, _ in tasks], None
        if in_process:
            randomness.seed_globals(key, indices[0])
        outer = randomness.current.set(unused := (key, SAMPLE, indices[0]))
        try:
            with contextlib.suppress(Exception):
                items = self._dataset.__getitems__(indices)
            drew = randomness.current.get() is not unused
        finally:
            randomness.current.reset(outer)
        if drew or (in_process and randomness.globals_were_used(key, indices[0])):
            self._draws = True
            return None
        # Some return a collated batch instead, which has no samples to transform.
        return items if isinstance(items, list) and len(items) == len(indices) else None


class Fetcher(NamedTuple):
    indexable: Any  # None if the items are given
    transform: Callable[[Any], Any] | None
    flatten: bool
    keep_bfloat16: bool = False
    bulk: BulkReader | None = None

    @property
    def in_bulk(self) -> bool:
        return self.bulk is not None

    def load(self, key: EpochKey, index: int, item: Any, *, given: bool = False) -> Any:
        """The sample, or a `Failed`."""
        outer = randomness.current.set((key, SAMPLE, index))
        try:
            if self.indexable is not None and not given:
                item = self.indexable[index]
            if self.transform is not None:
                item = self.transform(item)
            refuse_coroutine("Loader", item)
            return samples.flatten(item, self.keep_bfloat16) if self.flatten else item
        except BaseException as error:
            return failed(error)
        finally:
            randomness.current.reset(outer)

    def load_each(self, key: EpochKey, tasks: list[Task], in_process: bool) -> Iterator[Any]:
        """One at a time, since the dataset may reuse its arrays."""
        items = self.bulk.read(key, tasks, in_process) if self.bulk else None
        for at, (index, item) in enumerate(tasks):
            if in_process:
                randomness.seed_globals(key, index)
            yield self.load(key, index, items[at] if items else item, given=bool(items))


class AsyncFetcher(NamedTuple):
    """The steps before a `Fetcher`, if `__getitem__` or the transform is a coroutine function."""

    blocking_dataset: Any  # each of these three may be None
    async_dataset: Any
    transform: Callable[[Any], Any] | None

    def read(self, key: EpochKey, index: int, item: Any) -> Any:
        if self.blocking_dataset is None:
            return item
        outer = randomness.current.set((key, READ, index))
        try:
            return self.blocking_dataset[index]
        except BaseException as error:
            return failed(error)
        finally:
            randomness.current.reset(outer)

    async def load(self, key: EpochKey, index: int, item: Any) -> Any:
        try:
            if self.async_dataset is not None:
                randomness.current.set((key, READ, index))
                item = await self.async_dataset[index]
            if self.transform is not None and type(item) is not Failed:
                randomness.current.set((key, SAMPLE, index))
                item = await self.transform(item)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # otherwise only something that the sample awaited was cancelled
            return failed(error)
        return item
