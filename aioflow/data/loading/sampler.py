"""Which samples make each batch, and how far an epoch has come.

A position counts the samples of all ranks, in the epoch's order. So a saved one means the same for
any batch size and any number of ranks.
"""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioflow.data.randomness import ORDER, EpochKey


class Split(NamedTuple):
    """An epoch goes in rounds, each of which gives every rank one batch."""

    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    even: bool = True

    @property
    def round_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def pads(self) -> bool:
        """Whether samples are repeated so that no rank is a batch short."""
        return self.even and self.world_size > 1

    def batches(self, samples: int) -> int:
        whole, rest = divmod(samples, self.round_size)
        return whole + bool(self.share(range(rest)) and not self.drop_last)

    def share(self, positions: range) -> range:
        """This rank's part of a round. If `even`, a round that is too short has repeats."""
        first = self.rank % len(positions) if self.even and positions else self.rank
        return positions[first :: self.world_size]


class Shuffled:
    """The index at each position. The first worker to ask draws them, as that can take a while."""

    def __init__(self, key: EpochKey, length: int) -> None:
        self._key = key
        self._length = length
        self._drawing = threading.Lock()
        self._indices: NDArray[Any] | None = None

    def __call__(self, position: int) -> int:
        if self._indices is None:
            with self._drawing:
                if self._indices is None:
                    bits = np.random.PCG64(self._key.sequence(ORDER))
                    self._indices = np.random.Generator(bits).permutation(self._length)
        index: int = self._indices.item(position)
        return index


@dataclasses.dataclass
class Cursor:
    """Counts what has been handed over, never what was only prefetched."""

    epoch: int
    position: int = 0
    skipped: int = 0
    source_state: dict[str, Any] | None = None  # an iterable's own, and the position it is from
    begun: bool = False  # a loop has taken it, so the next loop is the next epoch
    finished: bool = False
    read_ahead: bool = False  # by a pipeline, whose own loop has not had all that is counted here
