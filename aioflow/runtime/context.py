"""The current stream, scope and instruction, in context variables: each task has its own."""

from __future__ import annotations

import threading
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aioflow.runtime.core.node import Node
    from aioflow.runtime.core.ownership import Owner
    from aioflow.runtime.core.run_queue import RunQueue
    from aioflow.runtime.execution.worker import ThreadWorker
    from aioflow.runtime.generator_scope import Boundary
    from aioflow.runtime.stream import Stream


class EnteredStream(NamedTuple):
    stream: Stream
    outer: EnteredStream | None
    boundary: Boundary | None = None  # set if it was entered in an async generator

    def runs(self, node: Node) -> bool:
        return node.queue is self.stream._queue


class _ThisThread(threading.local):
    worker: ThreadWorker | None = None
    polling = False  # whether it is inside `issue_and_poll_here`, doing a poller's work


entered_stream: ContextVar[EnteredStream | None] = ContextVar("aioflow.stream", default=None)
entered_scope: ContextVar[Owner | None] = ContextVar("aioflow.scope", default=None)
# Runs ops in place of the shared pool, if no stream has been entered.
private_pool: ContextVar[RunQueue | None] = ContextVar("aioflow.pool", default=None)
# The running coroutine instruction. For a plain function, `worker.current` says this at no cost.
running: ContextVar[Node | None] = ContextVar("aioflow.running", default=None)
this_thread = _ThisThread()


def current_stream() -> Stream | None:
    """The stream whose `with` block the calling code is in."""
    entered = entered_stream.get()
    while entered is not None and entered.boundary is not None:
        if entered.boundary.has_caller(entered.runs):
            break
        if entered.boundary.has_ended() and entered is entered_stream.get():
            entered_stream.set(entered.outer)  # the generator was closed by another task
        entered = entered.outer
    return None if entered is None else entered.stream


def current_worker() -> ThreadWorker | None:
    """The worker whose thread this is."""
    return this_thread.worker


def current_node() -> Node | None:
    """The instruction whose code is calling, which has ended if this task outlived it."""
    worker = this_thread.worker
    return (worker and worker.current) or running.get()


def detached_context() -> Context:
    """The caller's context variables, less its scope, its stream and its instruction."""
    context = copy_context()
    variables: tuple[Any, ...] = entered_scope, entered_stream, private_pool, running
    for variable in variables:
        context.run(variable.set, None)
    return context
