"""Single requests, answered in batches.

A call of an `@af.batched` function (`decorator`) becomes a request, which the function's `batcher`
puts in a `line`. While a line has requests it has one `turn`, an instruction that waits for a batch
to form and has `running` answer it.
"""

from aioflow.serving.decorator import batched
from aioflow.serving.results import BatchError

__all__ = ["BatchError", "batched"]
