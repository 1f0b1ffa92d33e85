"""Serving a model to many callers: in batches, or step by step with a stream of values for each.

A decorated function (`decorators`) is a service. Each call is admitted to the queue of one of its
dispatchers, which keeps an instruction pending while there is work (`core`). That instruction
answers one batch (`batching`) or runs one step (`streams`).
"""

from aioflow.serving.batching.results import BatchError
from aioflow.serving.core.service import all_stats
from aioflow.serving.core.stats import Histogram, Stats
from aioflow.serving.decorators import batched, streaming
from aioflow.serving.disconnect import ClientDisconnected, while_connected
from aioflow.serving.streams.generators import iterate
from aioflow.serving.streams.reader import Reader
from aioflow.serving.streams.request import Request

__all__ = [
    "BatchError",
    "ClientDisconnected",
    "Histogram",
    "Reader",
    "Request",
    "Stats",
    "all_stats",
    "batched",
    "iterate",
    "streaming",
    "while_connected",
]
