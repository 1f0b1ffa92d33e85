"""Batches of tensors from a dataset.

One batch's path: `loader` starts a `feed` for each epoch. The `order` says which samples make the
batch, or `readers` take them from an iterable. The threads of a `crew` load them by the `recipe`,
themselves or in `processes`, and write them into the `batch`, which is `collation`'s business.
"""

from aioflow.data.errors import WorkerError
from aioflow.data.loader import Loader
from aioflow.data.randomness import rng

__all__ = ["Loader", "WorkerError", "rng"]
