"""The handle of a call that is under way, as torch expects it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as c10d

from aioflow.dist.call import Call
from aioflow.runtime import (
    USER,
    ClosedError,
    Node,
    blocking_section,
    cpu_queue,
    detach,
    detached_context,
    issue_unthrottled,
    prepare,
    result_of,
    subscribe,
)


class Work(c10d.Work):
    """Ends when `nodes` have, and `finish` has copied their results into `outputs`."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: list[torch.Tensor],
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__()
        self.nodes = nodes
        self.receiver: tuple[Call, Sequence[int]] | None = None  # a recv, and its group's ranks
        self.listed_in: dict[Work, None] = {}  # its group's unfinished work, until it is waited for
        self.outputs = outputs
        self._lock = threading.Lock()  # guards the next two
        self._finish = finish
        self._future: Any = None

    @staticmethod
    def of_all(parts: Sequence[Work]) -> Work:
        nodes = [node for part in parts for node in part.nodes]
        outputs = [tensor for part in parts for tensor in part.outputs]
        return Work(nodes, outputs, lambda: [part.wait() for part in parts])

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's failure. After a `TimeoutError` the call is still under way."""
        for node in self.nodes:
            result_of(node, timeout.total_seconds() if timeout else None)
        with self._lock:
            if self._finish is not None:
                # Inference mode also lets it write to tensors that were made in that mode.
                with torch.inference_mode():
                    self._finish()
                self._finish = None
        self.listed_in.pop(self, None)  # or the group would keep its tensors alive
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if not all(node.done for node in self.nodes):
            return False
        if self.is_success():
            self.wait()
        return True

    def is_success(self) -> bool:
        return all(node.failure is None for node in self.nodes)

    def exception(self) -> BaseException | None:
        return next((node.failure.see() for node in self.nodes if node.failure), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        if self.receiver is None:
            raise RuntimeError("only the work of a recv has a source rank")
        self.wait()
        call, ranks = self.receiver
        return ranks.index(call.group.ranks[0])

    source_rank = _source_rank

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            ended: Any = torch.futures.Future()
            # C++, such as DDP's reducer, sees an error only if a callback has raised it.
            future = self._future = ended.then(_raise_if_failed)
        self._when_ended(ended)
        return future

    def _when_ended(self, ended: Any) -> None:
        """Complete the future on a pool thread: its callbacks may wait for other collectives."""
        pending = next((node for node in self.nodes if not node.done), None)
        if pending is not None:
            subscribe(pending, lambda: self._when_ended(ended), None)
            return
        complete = prepare(USER, "torch future", self._complete, (ended,), (), (), cpu_queue, [])
        with contextlib.suppress(ClosedError):
            issue_unthrottled(detach(complete, detached_context()))

    def _complete(self, ended: Any) -> None:
        outcome: object
        try:
            outcome = self.result()
        except Exception as error:
            outcome = error
        with blocking_section():
            ended.set_result(outcome)


def _raise_if_failed(ended: Any) -> Any:
    if isinstance(outcome := ended.value(), Exception):
        raise outcome
    return outcome
