"""Pipelines of stages, and the loader, which is one such pipeline with epochs, ranks and a state.

Both read one of the `sources`, describe their stages and hand them to the `engine`. A pipeline's
stages are in `operators`, and the loader's in `loading`. `samples` and `collation` make batches;
`processes`, `child` and `ipc` are worker processes. `reports` has what the monitor shows.
"""

from aioflow.data.engine.stats import StageStats, Stats
from aioflow.data.errors import WorkerError
from aioflow.data.loader import Loader
from aioflow.data.pipeline import Pipeline
from aioflow.data.randomness import rng

__all__ = ["Loader", "Pipeline", "StageStats", "Stats", "WorkerError", "rng"]
