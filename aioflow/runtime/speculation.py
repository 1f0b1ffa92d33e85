"""Work that nobody has asked for yet, such as a loader's prefetch.

It is inspected and traced like any other, but belongs to no scope and has no root in the order of
issue, so that no drain waits for it. Its owner bounds it, gives it up when a reset or the exit says
so, and issues it again if it is still wanted.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, NamedTuple, TypeVar

from aioflow.runtime import scheduler, threads, waiting
from aioflow.runtime.context import entered_scope, entered_stream, running
from aioflow.runtime.errors import ClosedError, ThreadLimitError
from aioflow.runtime.instruction import Instruction, build
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import change, hooks, ledger
from aioflow.runtime.origin import Origin
from aioflow.runtime.states import USER

Result = TypeVar("Result")

_NO_ROOT = 0
_BRIEF_PATIENCE = 0.25


class _Ending(NamedTuple):
    deadline: float
    may_block: bool  # on input that need never come, so it is not stuck if it stays


_ending: dict[Instruction[Any], _Ending] = {}  # shared without a lock, in single operations
hooks.forked.append(_ending.clear)


def detached_context() -> Context:
    """The caller's context variables, less its scope, its stream and its instruction."""
    context = copy_context()
    for variable in (entered_scope, entered_stream, running):
        context.run(variable.set, None)
    return context


def prepare(
    name: str, function: Callable[[], Result], lane: Lane, origin: Origin, context: Context
) -> Instruction[Result]:
    new = build(USER, name, function, (), (), (), lane, origin)
    new._context = context.copy()
    new._scope = new._parent = None
    return new


def issue(new: Instruction[Any]) -> None:
    """Queue `new`, past back-pressure and the `blocking` option."""
    if ledger.closed:
        raise ClosedError(f"{new.name} was issued after the session closed at exit")
    ledger.start()
    try:
        change(_link, new)
    except ThreadLimitError:
        if not threads.reclaim():
            raise
        change(_link, new)


def expect_end(instruction: Instruction[Any], *, may_block: bool = False) -> None:
    """Have a reset and the exit wait for work that has been told to end, for a time."""
    for each in list(_ending):
        if each._done:
            _ending.pop(each, None)
    patience = ledger.options.shutdown_timeout
    if may_block:
        patience = min(patience, _BRIEF_PATIENCE)
    _ending.setdefault(instruction, _Ending(time.monotonic() + patience, may_block))


def pause() -> None:
    for hook in hooks.pause_speculation:
        hook()


def block_for_ends() -> list[Instruction[Any]]:
    """Returns what is stuck."""
    stuck = []
    for each, (deadline, may_block) in _ending.copy().items():
        if not each._done and not waiting.block(each, deadline - time.monotonic()):
            stuck += [] if may_block else [each]
    return stuck


async def wait_for_ends() -> None:
    for each, (deadline, _) in _ending.copy().items():
        if not each._done:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await waiting.suspend(each)


def _link(new: Instruction[Any]) -> None:
    scheduler.link(new)
    new._root = _NO_ROOT  # so what it issues gets a root of its own, as ordinary work
