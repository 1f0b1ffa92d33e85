"""How every package adds work to the scheduler: `prepare` a node, then `issue` it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Final

from aioflow.runtime import backpressure
from aioflow.runtime.context import current_node, entered_scope, running, this_thread
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import FETCH, NEW, Node, unretired
from aioflow.runtime.core.ownership import for_caller
from aioflow.runtime.core.record import Record
from aioflow.runtime.core.run_queue import RunQueue, Worker
from aioflow.runtime.errors import AioflowError, ClosedError, ThreadLimitError
from aioflow.runtime.execution.worker import reclaim_threads
from aioflow.runtime.session_state import (
    capture_callsite,
    change,
    change_core,
    get_options,
    holding_lock,
    scheduler,
    state,
)

# Bound once as `Final`, so that compiled code skips the global and attribute look-ups.
_copy_context: Final[Any] = copy_context
_entered_scope: Final[Any] = entered_scope.get
_running: Final[Any] = running.get
_this_thread: Final[Any] = this_thread


def prepare(
    kind: int,
    name: str,
    function: Any,
    args: tuple[Any, ...],
    reads: tuple[Record, ...],
    writes: tuple[Record, ...],
    queue: RunQueue,
    callsite: list[Any] | None = None,
    inputs: tuple[Node, ...] = (),
) -> Node:
    """A node for `function(*args)`, with the caller's context, scope and line."""
    if callsite is None:
        callsite = capture_callsite()
    new = Node(kind, name, function, args, reads, writes, queue, callsite)
    new.inputs = inputs
    new.context = _copy_context()
    if kind != FETCH:
        new.owner = for_caller(_entered_scope())
    worker: Worker | None = _this_thread.worker
    new.parent = None if worker is None else worker.current
    if new.parent is None:
        new.parent = _running()
    if new.parent is not None:
        new.priority = new.parent.priority
    return new


def detach(new: Node, context: Any, root: int = 0) -> Node:
    """Before its issue: clear the scope, parent and priority that `new` took from the caller.

    With a `root`, drains treat it as if it had been issued by the instruction of that number.
    """
    new.context, new.owner, new.root = context, None, root
    new.priority = 0.0
    if not state.closed:  # once it is, only nested work is admitted
        new.parent = None
    return new


def issue(new: Node, also: Callable[[], object] | None = None) -> None:
    """Put `new` in the order, after any back-pressure. An interrupt leaves it wholly in or out.

    `also` is called under the lock once it is in, as part of the same change.
    """
    if not state.started:
        get_options()
    if state.closed:  # checked before taking the lock, which a frozen daemon thread may hold
        _refuse_unless_nested(new)
    elif (
        len(scheduler.pending) >= state.count_mark or scheduler.held_bytes > state.bytes_mark
    ) and (new.kind != FETCH and not holding_lock()):
        backpressure.admit()
    issue_unthrottled(new, False, also)
    if new.number >= state.next_pause and new.state != NEW:
        backpressure.pause_issuer(new)


def issue_unthrottled(
    new: Node, claim: bool = False, also: Callable[[], object] | None = None
) -> None:
    """`issue` with no back-pressure or `blocking` option, for callers that bound their own work.

    With `claim`, a node that is ready at once goes to no worker, and the caller must end it.
    """
    if holding_lock():
        state.backlog.append(partial(_link_for_finalizer, new, also))
        return
    while True:
        try:
            if also is None:
                change_core(_link, new, claim)
            else:
                change(_link_with, new, claim, also)
            return
        except ThreadLimitError:
            if not reclaim_threads():
                raise


def queue_of(stream: Any) -> RunQueue:
    """A `Stream`'s queue. Raises if it is closed."""
    queue: RunQueue = stream._queue
    if queue.closing:
        caller = current_node()
        # Queued work still finishes, and that includes what it issues.
        if caller is None or caller.queue is not queue:
            raise ClosedError(f"stream {stream.name!r} is closed; make a new one")
    return queue


def new_failure(node: Node | None, error: BaseException | None) -> Failure:
    """How `node` failed, or with no `error` that it was cancelled."""
    return Failure(scheduler, node, error)


def _link(new: Node, claim: bool) -> None:
    if state.closed:
        _refuse_unless_nested(new)
    scheduler.link(new, claim)


def _link_with(new: Node, claim: bool, also: Callable[[], object] | None) -> None:
    _link(new, claim)
    if also is not None:
        also()


def _link_for_finalizer(new: Node, also: Callable[[], object] | None) -> None:
    try:
        _link_with(new, new.queue.new_worker is None, also)
    except AioflowError as refusal:
        scheduler.refuse(new, Failure(scheduler, new, refusal).report())


def _refuse_unless_nested(new: Node) -> None:
    if unretired(new.parent) is None:
        raise ClosedError(
            f"{new.name} was issued after the session closed at exit; issue it earlier, "
            "for instance from an atexit handler registered after `import aioflow`"
        )
