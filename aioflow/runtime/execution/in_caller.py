"""Work that costs less than handing it to a stream runs on the thread that asked for it."""

from __future__ import annotations

import threading
from typing import Any, Final

from aioflow._platform import COMPILED, running_loop
from aioflow.runtime.context import entered_stream
from aioflow.runtime.session_state import (
    enter,
    flush,
    holding_lock,
    leave,
    lock,
    release_if_leaked,
    scheduler,
    state,
)

# Estimated nanoseconds.
QUEUEING_COST: Final = 8000  # to queue a node
HANDOVER_COST: Final = 150000  # to wake a thread and be woken by it
_ITERATION_BUDGET: Final = 500000  # for work between those two costs, per event loop iteration

_entered_stream: Final[Any] = entered_stream.get
_compiled: Final = bool(COMPILED)
_budgets: Final[Any] = threading.local()


def run_in_caller(cost: int, attempt: Any, plan: Any, values: Any, params: Any) -> Any:
    """`attempt(plan, values, params)`, with no other op or change between its start and its end.

    The attempt must check that the records it touches are free. Returns None without calling it if
    the work has to be queued: it costs too much, a stream is named, or others wait for the lock.
    """
    if (
        _entered_stream() is not None
        or state.in_caller
        or state.contended
        or state.closed
        or state.backlog
        or (cost > QUEUEING_COST and not _can_spare(cost))
    ):
        return None
    if _compiled:  # no signal can come between taking the lock and `try`, and `with` costs 0.15 µs
        enter()
        try:
            state.in_caller = True
            return attempt(plan, values, params)
        finally:
            state.in_caller = False
            leave()
    nested = holding_lock()
    try:
        with lock:
            try:
                state.in_caller = state.held = True
                return attempt(plan, values, params)
            finally:
                state.in_caller = state.held = False
    except BaseException:
        release_if_leaked(nested)
        raise
    finally:
        if state.backlog or scheduler.outbox:  # left by a finalizer
            flush()


class _Budget:
    """What one thread has spent since its loop last had a turn."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.spent = 0

    def end(self) -> None:
        self.loop = None


def _can_spare(cost: int) -> bool:
    if cost > HANDOVER_COST:
        return False
    loop = running_loop()
    if loop is None:
        return True
    budget: _Budget | None = getattr(_budgets, "current", None)
    if budget is None or budget.loop is not loop:
        budget = _Budget(loop)
        loop.call_soon(budget.end)
        _budgets.current = budget
    budget.spent += cost
    return budget.spent <= _ITERATION_BUDGET
