"""What happens when an allocation fails: free what can be freed, wait a little, try again."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from aioflow.runtime import waiting
from aioflow.runtime.context import this_thread
from aioflow.runtime.errors import DeadlockError, OutOfMemoryError
from aioflow.runtime.ledger import hooks, ledger
from aioflow.runtime.worker import Worker

Result = TypeVar("Result")

_RETRY_PERIOD = 0.02
_starving: set[Worker | None] = set()  # they free nothing, so they do not wait for each other


def retry(allocate: Callable[[], Result], explain: Callable[[], str]) -> Result:
    """Call after `allocate` has raised `MemoryError`. `explain` words the final error."""
    _starving.add(this_thread.worker)
    try:
        gc.collect()
        for _ in _chances():
            for release in hooks.release_memory:
                release()
            with contextlib.suppress(MemoryError):
                return allocate()
    finally:
        _starving.discard(this_thread.worker)
    raise OutOfMemoryError(explain()) from None


def _chances() -> Iterator[None]:
    """Yields at once, then whenever other work may have freed something, for `stall_timeout`."""
    deadline = time.monotonic() + ledger.options.stall_timeout
    while True:
        others = [worker.current for worker in list(ledger.awake) if worker not in _starving]
        yield
        if not others or time.monotonic() > deadline:
            return
        with contextlib.suppress(DeadlockError):
            if others[0] is not None and not others[0]._done:
                waiting.block(others[0], _RETRY_PERIOD)
                continue
        time.sleep(_RETRY_PERIOD / 10)
