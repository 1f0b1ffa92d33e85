"""Random numbers that depend on the seed, the epoch and the sample, and on no worker."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from aioflow.tensor import random as tensor_random

# What the numbers are for, so that no two uses share any.
ORDER, READ, SAMPLE, BATCH, GLOBALS = range(5)


T = TypeVar("T")


class EpochKey(NamedTuple):
    seed: int
    epoch: int

    def sequence(self, purpose: int, index: int = 0) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(purpose, self.epoch, index))


# What a generator is made from, until `rng` replaces it: making one costs 15 µs.
current: ContextVar[tuple[EpochKey, int, int] | np.random.Generator | None] = ContextVar(
    "aioflow.sample", default=None
)


def rng() -> np.random.Generator:
    """The generator of the sample that is being loaded: call it in a dataset or a transform.

    Its numbers depend only on the loader's seed, the epoch and the sample's index. In a `collate`
    function it is the batch's generator. Outside a loader it is a new, unseeded one.
    """
    source = current.get()
    if source is None:
        return np.random.default_rng()
    if isinstance(source, tuple):
        key, purpose, index = source
        source = np.random.Generator(np.random.PCG64(key.sequence(purpose, index)))
        current.set(source)
    return source


def seed_globals(key: EpochKey, index: int) -> None:
    """For a worker process, where one sample at a time has the global generators to itself."""
    words = key.sequence(GLOBALS, index).generate_state(8)
    python, _, own, for_torch = words.view(np.uint64).tolist()
    random.seed(python)
    np.random.seed(words[2:4])
    tensor_random.seed(own)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(for_torch)


def globals_were_used(key: EpochKey, index: int) -> bool:
    """Whether any has been drawn from since `seed_globals(key, index)`. It uses them itself."""
    now = _draw_from_globals()
    seed_globals(key, index)
    return now != _draw_from_globals()


def _draw_from_globals() -> list[Any]:
    drawn = [random.random(), np.random.random(), tensor_random.next_key()]
    if (torch := sys.modules.get("torch")) is not None:
        drawn.append(torch.rand(2, device="cpu", dtype=torch.float64).tolist())
    return drawn


class ShuffleBuffer(Generic[T]):
    """Once it is full, each new item pushes out one chosen at random."""

    def __init__(self, size: int, seed: np.random.SeedSequence) -> None:
        self._size = size
        self._items: list[T] = []
        self._random = random.Random(seed.generate_state(4).tobytes())  # quicker for single draws

    def push(self, item: T) -> list[T]:
        self._items.append(item)
        return [self._pop()] if len(self._items) >= self._size else []

    def flush(self) -> Iterator[T]:
        while self._items:
            yield self._pop()

    def _pop(self) -> T:
        items, at = self._items, int(self._random.random() * len(self._items))
        items[at], items[-1] = items[-1], items[at]
        return items.pop()
