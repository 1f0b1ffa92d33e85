"""Random numbers that depend on the seed, the epoch and the sample, and on no worker."""

from __future__ import annotations

import random
import sys
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from aioflow.tensor import random as tensor_random

# What the numbers are for, so that no two uses share any.
ORDER, READ, SAMPLE, BATCH, GLOBALS = range(5)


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
