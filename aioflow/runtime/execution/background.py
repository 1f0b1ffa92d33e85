"""Work that nobody has asked for yet, such as a loader's prefetch.

It is inspected and traced like any other, but belongs to no scope, and no drain waits for it. The
code that issues it must bound it, stop it in `hooks.pause_background` (called by a reset and by
exit), and issue it again if it is still wanted.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import NamedTuple

from aioflow.runtime import waiting
from aioflow.runtime.callsite import Callsite
from aioflow.runtime.core.node import NO_ROOT, USER, Node
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import get_options

_BRIEF_TIMEOUT = 0.25


class _Ending(NamedTuple):
    deadline: float
    may_block: bool  # it may be waiting for input, so it is not reported as stuck


_ending: dict[Node, _Ending] = {}  # shared without a lock, in single operations
hooks.forked.append(_ending.clear)


def prepare_background(
    name: str, function: Callable[[], object], queue: RunQueue, callsite: Callsite, context: Context
) -> Node:
    """A node for `issue_unthrottled`."""
    get_options()
    new = Node(USER, name, function, (), (), (), queue, callsite)
    new.context, new.root = context.copy(), NO_ROOT
    return new


def expect_end(node: Node, *, may_block: bool = False) -> None:
    """Have a reset and the exit wait for work that has been told to end, for a time."""
    for each in list(_ending):
        if each.done:
            _ending.pop(each, None)
    timeout = get_options().shutdown_timeout
    if may_block:
        timeout = min(timeout, _BRIEF_TIMEOUT)
    _ending.setdefault(node, _Ending(time.monotonic() + timeout, may_block))


def pause() -> None:
    for hook in hooks.pause_background:
        hook()


def _expected() -> Iterator[tuple[Node, _Ending]]:
    """Work that was running at the pause may have issued more, and then told that to end too."""
    first = _ending.copy()
    yield from first.items()
    yield from (each for each in _ending.copy().items() if each[0] not in first)


def block_for_ends() -> list[Node]:
    """Wait for the nodes given to `expect_end`; returns those that are stuck."""
    stuck = []
    for each, (deadline, may_block) in _expected():
        if not each.done and not waiting.block(each, deadline - time.monotonic()):
            stuck += [] if may_block else [each]
    return stuck


async def wait_for_ends() -> None:
    for each, (deadline, _) in _expected():
        if not each.done:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await waiting.suspend(each)
