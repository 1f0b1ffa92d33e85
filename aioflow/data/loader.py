"""`af.data.Loader`: its options, its epochs and its saved state."""

from __future__ import annotations

import inspect
import operator
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from aioflow import devices
from aioflow.data.batch import Plan
from aioflow.data.crew import Crew
from aioflow.data.datasets import Dataset
from aioflow.data.feed import Feed
from aioflow.data.iterators import AsyncBatches, Batches, join_if_harmless
from aioflow.data.order import Cursor, Shuffled, Split
from aioflow.data.randomness import EpochKey
from aioflow.data.recipe import Recipe
from aioflow.runtime import capture_callsite, find_placement, get_options, is_closed, type_name

_MOST_DEFAULT_WORKERS = 8
_SEED_BITS = 48  # exact in any reader of JSON


class Loader:
    """Batches of tensors from a dataset, by `for` or `async for`. Each loop is one epoch.

    `dataset` has `__len__` and `__getitem__`, or is an iterable, an async iterable or a generator
    function. `workers` threads load its samples and apply `transform`; with `processes=True` each
    has a process do that. They stay `prefetch` batches ahead, and end when the loop is left in any
    way. For a `seed`, the order and the numbers of `af.data.rng()` are the same for any workers.

    A sample's exception is raised with its index, unless `on_error` is "skip" or a function of the
    index and the exception. See docs/data.md for the rest.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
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
    ) -> None:
        self._kept: list[Crew] = []
        self._dataset = Dataset(dataset)
        self._device = devices.find(device)
        self._origin = capture_callsite()
        self._split = Split(
            _integer("batch_size", batch_size, 1),
            _flag("drop_last", drop_last),
            *_place(rank, world_size),
        )
        self._shuffle = _flag("shuffle", shuffle)
        if self._shuffle and not self._dataset.indexable:
            raise ValueError(
                f"Loader: {self._dataset.name} has no indices to shuffle; shuffle inside it with "
                "af.data.rng(), or pass a list"
            )
        if seed is None:  # ranks must agree on the order, and cannot be asked here
            seed = secrets.randbits(_SEED_BITS) if self._split.world_size == 1 else 0
        self._seed = _integer("seed", seed, 0)
        self._collate = _function("collate", collate)
        indexable = dataset if self._dataset.indexable else None
        self._recipe = Recipe(indexable, _function("transform", transform), collate is None)
        if not callable(on_error) and on_error not in ("raise", "skip"):
            raise ValueError(f"Loader: on_error is 'raise', 'skip' or a function, not {on_error!r}")
        self._on_error = _function("on_error", on_error) if callable(on_error) else None
        self._skips = on_error != "raise"

        if workers is None:
            workers = min(get_options().cores, _MOST_DEFAULT_WORKERS)
        self._workers = _integer("workers", workers, 0)
        has_work = self._workers > 0 and (self._dataset.indexable or transform is not None)
        self._processes = _flag("processes", processes) and has_work
        self._keep_workers = _flag("keep_workers", keep_workers)
        if prefetch is None:
            prefetch = 1 + -(-self._workers // self._split.batch_size)
        prefetch = _integer("prefetch", prefetch, 0)
        self._prefetch = prefetch if self._workers else 0
        self._cursor = Cursor(0)

    @property
    def dataset(self) -> Any:
        return self._dataset.given

    @property
    def batch_size(self) -> int:
        return self._split.batch_size

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early; else the next one. The first is 0."""
        return self._cursor.epoch + self._cursor.finished

    @property
    def skipped(self) -> int:
        """The samples that this rank has skipped in the latest epoch."""
        return self._cursor.skipped

    def __len__(self) -> int:
        """The batches in a whole epoch, which are as many on every rank."""
        return self._split.batches(self._dataset.length())

    def __bool__(self) -> bool:
        return True  # rather than raise for an iterable

    def __iter__(self) -> Batches:
        batches = Batches(self._new_feed(in_async_for=False), self)
        batches._feed.start()  # noqa: SLF001
        return batches

    def __aiter__(self) -> AsyncBatches:
        batches = AsyncBatches(self._new_feed(in_async_for=True), self)
        batches._feed.start()  # noqa: SLF001
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. If a loaded state is in that epoch, it resumes."""
        epoch = _integer("epoch", epoch, 0)
        if self._cursor.begun or epoch != self._cursor.epoch:
            self._cursor = Cursor(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, for JSON: batches that were only prefetched do not count."""
        cursor = Cursor(self.epoch) if self._cursor.finished else self._cursor
        return {
            "seed": self._seed,
            "epoch": cursor.epoch,
            "position": cursor.position,
            "skipped": cursor.skipped,
            **self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from `state`, with its seed."""
        identity, counts = self._identity(), ("seed", "epoch", "position", "skipped")
        if not isinstance(state, Mapping):
            raise TypeError(f"Loader: a state is a dict, not {type_name(state)}")
        if missing := [name for name in (*counts, *identity) if name not in state]:
            raise ValueError(f"Loader: this is not a loader's state: it lacks {', '.join(missing)}")
        seed, epoch, position, skipped = (
            _integer(f"the state's {name}", state[name], 0) for name in counts
        )
        for name, ours in identity.items():
            # Between epochs there is no order to keep, so the dataset may have grown.
            if position and state[name] != ours:
                raise ValueError(
                    f"Loader: the state is from the middle of an epoch with {name}="
                    f"{state[name]!r}, but this loader has {name}={ours!r}"
                )
        if identity["length"] is not None and position > identity["length"]:
            raise ValueError(f"Loader: the state's position {position} is beyond the dataset")
        self._seed, self._cursor = seed, Cursor(epoch, position, skipped)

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

    def _identity(self) -> dict[str, Any]:
        length = self._dataset.length() if self._dataset.indexable else None
        return {"length": length, "shuffle": self._shuffle}

    def _new_feed(self, *, in_async_for: bool) -> Feed:
        dataset = self._dataset
        length = dataset.length() if dataset.indexable else None
        dataset.claim()
        if self._cursor.begun:
            self._cursor = Cursor(self._cursor.epoch + 1)
        self._cursor.begun = True
        key = EpochKey(self._seed, self._cursor.epoch)
        plan = Plan(
            name=dataset.name,
            origin=self._origin,
            key=key,
            split=self._split,
            length=length,
            index_at=Shuffled(key, length) if self._shuffle and length else int,
            collate=self._collate,
            device=self._device,
            skips=self._skips,
        )
        return Feed(
            plan,
            self._cursor,
            self._crew(),
            partial(dataset.new_reader, in_async_for=in_async_for),
            prefetch=self._prefetch,
            inline=not (self._workers or in_async_for or dataset.reads_async(in_async_for=False)),
            on_error=self._on_error,
            keep_crew=self._kept.append if self._keep_workers else None,
        )

    def _crew(self) -> Crew:
        while self._kept:
            if not (kept := self._kept.pop()).closed:
                return kept
        size = max(self._workers, 1)
        return Crew(self._dataset.name, self._origin, self._recipe, size, processes=self._processes)


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"Loader: {name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"Loader: {name} must be at least {least}, not {number}")
    return number


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"Loader: {name} must be True or False, not {value!r}")
    return bool(value)


def _function(name: str, value: Any) -> Any:
    if value is not None and (not callable(value) or inspect.iscoroutinefunction(value)):
        raise TypeError(f"Loader: {name} must be a plain function, not {value!r}")
    return value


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
