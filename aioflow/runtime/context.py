"""What surrounds the issuing code. Context variables, so each asyncio task has its own."""

from __future__ import annotations

import threading
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.scope import Scope
    from aioflow.runtime.stream import Stream
    from aioflow.runtime.worker import Worker


class EnteredStream(NamedTuple):
    stream: Stream
    outer: EnteredStream | None


class _ThisThread(threading.local):
    worker: Worker | None = None
    polling = False  # whether it is standing in for the thread of a polled lane


entered_stream: ContextVar[EnteredStream | None] = ContextVar("aioflow.stream", default=None)
entered_scope: ContextVar[Scope | None] = ContextVar("aioflow.scope", default=None)
# Set for coroutines only: for a function `worker.current` says the same, 0.7 µs cheaper.
running: ContextVar[Instruction[Any] | None] = ContextVar("aioflow.running", default=None)
this_thread = _ThisThread()
SPENT = Context()  # replaces an ended instruction's context, which may keep much alive


def enclosing_instruction() -> Instruction[Any] | None:
    """The instruction whose code is calling, which may have ended if this is a stray task."""
    worker = this_thread.worker
    return (worker and worker.current) or running.get()
