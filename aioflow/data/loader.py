"""`af.data.Loader`: its options, its epochs and its saved state."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from aioflow import devices
from aioflow.data import arguments, diagnostics
from aioflow.data.collation import Output
from aioflow.data.engine.iterators import AsyncResults, Results, join_if_harmless
from aioflow.data.engine.worker_pool import WorkerPool
from aioflow.data.loading.batch import Plan
from aioflow.data.loading.datasets import Dataset, has_getitems
from aioflow.data.loading.epoch import Epoch, Settings
from aioflow.data.loading.fetcher import AsyncFetcher, BulkReader, Fetcher
from aioflow.data.loading.readers import IterableReader
from aioflow.data.loading.sampler import Cursor, Shuffled, Split
from aioflow.data.randomness import EpochKey
from aioflow.data.sources import Nestable, Source
from aioflow.runtime import capture_callsite, find_placement, get_options, is_closed, type_name

_DEFAULT_TASKS = 32
_MOST_DEFAULT_WORKERS = 8
_SEED_BITS = 48  # exact in any reader of JSON


class Loader(Nestable):
    """Batches of tensors from a dataset, by `for` or `async for`. Each loop is one epoch.

    `dataset` has `__len__` and `__getitem__`, or is an iterable, an async iterable or a generator
    function. `workers` threads load its samples and apply `transform`; with `processes=True` each
    has a process do that. They stay `prefetch` batches ahead, and end when the loop is left in any
    way. For a `seed`, the order and the numbers of `af.data.rng()` are the same for any workers.

    If `__getitem__` or `transform` is async, `workers` counts tasks, and the default is 32.

    A sample's exception is raised with its index, unless `on_error` is "skip" or a function of the
    index and the exception. See docs/data.md for the rest.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: Literal["raise", "skip"] | Callable[[int, Exception], object] = "raise",
        workers: int | None = None,
        processes: bool = False,
        keep_workers: bool = False,
        prefetch: int | None = None,
        device: devices.Device | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        output: Literal["aioflow", "torch"] = "aioflow",
        batch_sampler: Iterable[Sequence[int]] | None = None,
        shuffle_buffer: int | None = None,
    ) -> None:
        self._kept: list[WorkerPool] = []
        self._dataset = Dataset(dataset)
        self._source: Dataset = self._dataset  # or the batch sampler: what an epoch goes through
        self._output = Output.checked("Loader", output, device, capture_callsite())
        self._shuffle = _flag("shuffle", shuffle)
        self._shuffle_buffer = _integer("shuffle_buffer", shuffle_buffer or 0, 0)
        if self._shuffle_buffer and self._dataset.indexable:
            raise ValueError(f"Loader: {self._dataset.name} has indices, so pass shuffle=True")
        if self._shuffle and not (self._dataset.indexable or self._shuffle_buffer):
            raise ValueError(
                f"Loader: {self._dataset.name} has no indices to shuffle; give shuffle_buffer, or "
                "pass a list"
            )
        if batch_sampler is not None:
            if not self._dataset.indexable or batch_size != 1 or shuffle or drop_last:
                raise ValueError(
                    "Loader: a batch_sampler needs a dataset with indices, and takes the place of "
                    "batch_size, shuffle and drop_last"
                )
            if not Source(batch_sampler).is_iterable:
                raise TypeError("Loader: batch_sampler must be an iterable of lists of indices")
            self._source = Dataset(batch_sampler, as_iterable=True)
        self._has_batch_size = batch_size is not None and batch_sampler is None
        place = _place(rank, world_size)
        if seed is None:  # ranks must agree on the order, and cannot be asked here
            seed = secrets.randbits(_SEED_BITS) if place[1] == 1 else 0
        self._seed = _integer("seed", seed, 0)
        if place[1] > 1 and not self._source.indexable:
            if diagnostics.is_split_by_rank(self._source.given):
                place = 0, 1
            else:
                diagnostics.warn_if_ranks_differ(self._source.given, stacklevel=3)
        self._split = Split(
            1 if batch_size is None else _integer("batch_size", batch_size, 1),
            _flag("drop_last", drop_last),
            *place,
            _flag("even", even),
        )
        self._collate = arguments.plain_function("Loader: collate", collate)
        if batch_size is None:
            self._collate = lambda one: one[0] if collate is None else collate(one[0])
        if not callable(on_error) and on_error not in ("raise", "skip"):
            raise ValueError(f"Loader: on_error is 'raise', 'skip' or a function, not {on_error!r}")
        handler = on_error if callable(on_error) else None
        self._skips = on_error != "raise"

        async_fetcher, self._fetcher = self._fetchers(transform)
        usual = min(get_options().cores, _MOST_DEFAULT_WORKERS)
        if workers is None:
            workers = usual if async_fetcher is None else _DEFAULT_TASKS
        workers = _integer("workers", workers, 0)
        self._threads = max(workers if async_fetcher is None else min(workers, usual), 1)
        has_work = self._fetcher.indexable is not None or self._fetcher.transform is not None
        self._processes = _flag("processes", processes) and workers > 0 and has_work
        if prefetch is None:
            prefetch = 1 + -(-workers // (1 if self._fetcher.in_bulk else self._split.batch_size))
        prefetch = _integer("prefetch", prefetch, 0)
        self._settings = Settings(
            workers,
            prefetch if workers else 0,
            arguments.plain_function("Loader: on_error", handler),
            async_fetcher,
            self._kept.append if _flag("keep_workers", keep_workers) else None,
        )
        self._cursor = Cursor(0)
        self._next_is_read_ahead = False
        if self._threads > 1 and not self._processes:
            on_threads = self._dataset.indexable and not self._dataset.has_async_getitem
            shared = dataset if on_threads else None, self._fetcher.transform
            diagnostics.warn_of_shared_file("Loader", "workers", *shared, stacklevel=3)

    @property
    def dataset(self) -> Any:
        return self._dataset.given

    @property
    def batch_size(self) -> int | None:
        return self._split.batch_size if self._has_batch_size else None

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early; else the next one. The first is 0."""
        return self._cursor.epoch + self._cursor.finished

    @property
    def skipped(self) -> int:
        """The samples that this rank has skipped in the latest epoch."""
        return self._cursor.skipped

    def __len__(self) -> int:
        """The batches in a whole epoch, which if `even` are as many on every rank."""
        return self._split.batches(self._source.length())

    def __bool__(self) -> bool:
        return True  # rather than raise for an iterable

    def __iter__(self) -> Results:
        return Results(self._new_epoch(in_async_for=False), self)

    def __aiter__(self) -> AsyncResults:
        return AsyncResults(self._new_epoch(in_async_for=True), self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. If a loaded state is in that epoch, it resumes."""
        epoch = _integer("epoch", epoch, 0)
        if self._cursor.begun or epoch != self._cursor.epoch:
            self._cursor = Cursor(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, for JSON: batches that were only prefetched do not count."""
        if self._cursor.read_ahead:
            diagnostics.warn_of_read_ahead(self._dataset.name, stacklevel=3)
        cursor = Cursor(self.epoch) if self._cursor.finished else self._cursor
        own = {"dataset": copy.deepcopy(cursor.source_state)} if cursor.source_state else {}
        return {
            "seed": self._seed,
            "epoch": cursor.epoch,
            "position": cursor.position,
            "skipped": cursor.skipped,
            **self._identity(),
            **own,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from `state`, with its seed."""
        identity, counts = self._identity(), ("seed", "epoch", "position", "skipped")
        if not isinstance(state, Mapping):
            raise TypeError(f"Loader: a state is a dict, not {type_name(state)}")
        if missing := [name for name in (*counts, "length", "shuffle") if name not in state]:
            raise ValueError(f"Loader: this is not a loader's state: it lacks {', '.join(missing)}")
        seed, epoch, position, skipped = (
            _integer(f"the state's {name}", state[name], 0) for name in counts
        )
        for name in ("length", "shuffle", "shuffle_buffer", "batch_sampler"):
            # Between epochs there is no order to keep, so the dataset may have grown.
            if position and (theirs := state.get(name)) != (ours := identity.get(name)):
                raise ValueError(
                    f"Loader: the state is from the middle of an epoch with {name}="
                    f"{theirs!r}, but this loader has {name}={ours!r}"
                )
        if self._source.indexable and position > identity["length"]:
            raise ValueError(f"Loader: the state's position {position} is beyond the dataset")
        own = copy.deepcopy(state.get("dataset"))
        if own is not None and not (isinstance(own, dict) and own.keys() == {"position", "state"}):
            raise ValueError("Loader: the state's dataset is not one that a loader saved")
        if position and own is None and not self._source.indexable:
            diagnostics.warn_if_order_is_lost(self._source.given, epoch, stacklevel=3)
        self._seed, self._cursor = seed, Cursor(epoch, position, skipped, own)

    def close(self) -> None:
        """End the workers that `keep_workers` has kept. The next loop starts new ones."""
        while self._kept:
            join_if_harmless(self._kept.pop().close())

    def __del__(self) -> None:
        if getattr(self, "_kept", None) and not is_closed():
            self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Loader cannot be pickled; save its state_dict()")

    def __repr__(self) -> str:
        return f"<Loader of {self._dataset.name}, batch_size={self.batch_size}, epoch {self.epoch}>"

    def _set_read_ahead(self, is_ahead: bool) -> None:
        self._next_is_read_ahead = is_ahead
        self._cursor.read_ahead &= is_ahead

    def _identity(self) -> dict[str, Any]:
        """What a position depends on."""
        length = self._dataset.length() if self._dataset.indexable else None
        # Only if they are used, so that other loaders' states stay as version 1 had them.
        newer = {
            "shuffle_buffer": self._shuffle_buffer,
            "batch_sampler": self._source is not self._dataset,
        }
        return {"length": length, "shuffle": self._shuffle} | {k: v for k, v in newer.items() if v}

    def _fetchers(self, transform: Any) -> tuple[AsyncFetcher | None, Fetcher]:
        """The steps that need an event loop, if any do, and those that follow on threads."""
        if transform is not None and not callable(transform):
            raise TypeError(
                f"Loader: transform must be a plain function or an async one, not {transform!r}"
            )
        dataset = self._dataset.given if self._dataset.indexable else None
        fetcher = Fetcher(dataset, transform, self._collate is None, self._output.to_torch)
        awaited = transform if arguments.is_async(transform) else None
        if self._dataset.has_async_getitem:
            first = AsyncFetcher(None, dataset, awaited)
        elif awaited is not None:
            first = AsyncFetcher(dataset, None, awaited)
        else:
            return None, fetcher._replace(
                bulk=BulkReader(dataset) if has_getitems(dataset) else None
            )
        return first, fetcher._replace(indexable=None, transform=None if awaited else transform)

    def _new_epoch(self, *, in_async_for: bool) -> Epoch:
        dataset, source = self._dataset, self._source
        length = dataset.length() if dataset.indexable else None
        if not source.indexable:
            source.claim("Loader")
        if self._cursor.begun:
            self._cursor = Cursor(self._cursor.epoch + 1)
        self._cursor.begun = True
        self._cursor.read_ahead, self._next_is_read_ahead = self._next_is_read_ahead, False
        source.start_epoch(self._cursor.epoch)
        key = EpochKey(self._seed, self._cursor.epoch)
        plan = Plan(
            name=dataset.name,
            key=key,
            split=self._split,
            length=length,
            index_at=Shuffled(key, length) if self._shuffle and length else int,
            fetcher=self._fetcher,
            collate=self._collate,
            output=self._output,
            skips=self._skips,
        )
        reader = None
        if not source.indexable:
            reader = partial(
                IterableReader,
                source=source,
                shuffle_buffer=self._shuffle_buffer,
                gives_indices=source is not dataset,
            )
        return Epoch(
            plan,
            self._settings,
            self._cursor,
            self._pool(),
            reader,
            reads_async=not source.indexable and source.reads_async(in_async_for=in_async_for),
            in_async_for=in_async_for,
        )

    def _pool(self) -> WorkerPool:
        while self._kept:
            if not (kept := self._kept.pop()).closed:
                return kept
        name = self._dataset.name
        pool = WorkerPool(f"load-{name}", self._output.callsite, "loader", self._threads)
        if self._processes:
            pool.use_processes("Loader", name, self._fetcher.load_each)
        return pool


def _integer(name: str, value: Any, least: int) -> int:
    return arguments.integer(f"Loader: {name}", value, least)


def _flag(name: str, value: Any) -> bool:
    return arguments.flag(f"Loader: {name}", value)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        world_size = find_placement().world_size
    world_size = _integer("world_size", world_size, 1)
    if rank is None and world_size > 1:
        found = find_placement()
        if found.world_size != world_size:
            raise ValueError(f"Loader: world_size={world_size} is not the job's, so give rank too")
        rank = found.rank
    rank = _integer("rank", 0 if rank is None else rank, 0)
    if rank >= world_size:
        raise ValueError(f"Loader: rank must be below world_size ({world_size}), not {rank}")
    return rank, world_size
