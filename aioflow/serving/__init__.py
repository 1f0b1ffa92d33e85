"""Serving a model to many callers: in batches, or step by step with a stream of values for each.

`decorators` makes a `Service` of each decorated function. A call joins the queue of one of the
service's `Dispatcher`s, which keeps a `Task` pending while there is work (all in `core`). That is
an instruction, not an `asyncio.Task`, and runs one batch (`batching`) or one step (`streams`).

The `streams` here are streams of values. An `af.Stream`, as in `stream=`, is a thread.
"""

from aioflow._platform.pickling import keep_former_module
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

keep_former_module("aioflow.serving.results", BatchError)
