"""Makes a failed write to an `af.persistent` tensor fail the whole call that issued it.

Such a tensor is not marked as failed, since other calls must go on using it. So nothing in the
tensor keeps the rest of the call from computing an answer from its stale values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from aioflow.devices import CPU
from aioflow.graphs.execution.resources import Resources
from aioflow.runtime import TINY, Failure, Node, issue, prepare
from aioflow.tensor import Buffer


class PersistentWrites:
    """Shared by the tasks of one call. A task adds to `failed` before any that follows it starts.

    A call of a single task needs none, since that task holds all the results.
    """

    def __init__(self) -> None:
        self.failed: dict[Buffer, Failure] = {}
        self.writers: list[Node] = []  # added by the caller, before the check is issued

    def issue_check(self, name: str, results: Sequence[Buffer], resources: Resources) -> None:
        """Hold the results back until the writes have ended, and fail them if one has failed."""
        if not self.writers or not results:
            return
        devices = {buffer.spec.device for buffer in results}
        queue = resources.queue(devices.pop() if len(devices) == 1 else CPU, 0)
        check, buffers = _Check(self, results), tuple(results)
        issue(prepare(TINY, name, check, (), buffers, buffers, queue, None, tuple(self.writers)))


def fail_results(results: Sequence[Buffer], failures: Iterable[Failure | None]) -> None:
    """Give the first of `failures`, if there is one, to each result that has none of its own."""
    first = next(filter(None, failures), None)
    for buffer in results:
        buffer.failure = buffer.failure or first


class _Check:
    def __init__(self, writes: PersistentWrites, results: Sequence[Buffer]) -> None:
        self._writes, self._results = writes, results

    def __call__(self) -> None:
        whole_tasks = [node.failure for node in self._writes.writers]
        fail_results(self._results, [*self._writes.failed.values(), *whole_tasks])

    with_spoilt_inputs = __call__  # what the runtime calls if a result or a writer has failed
