"""Calling `on_leave` exactly once for each request, whether it is plain or async."""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable
from contextvars import Context
from typing import TYPE_CHECKING, Any

from aioflow._platform import running_loop
from aioflow.runtime import AioflowError, Node, new_failure, submit
from aioflow.serving.core.calls import fail
from aioflow.serving.streams.reader import wrap_control_flow

if TYPE_CHECKING:
    from aioflow.serving.streams.streamer import StreamCall, Streamer


def call_on_leave(service: Streamer, node: Node, over: deque[StreamCall]) -> Any:
    """Call it for each of `over` that is owed it. If it is async, returns a coroutine to finish."""
    on_leave = service.settings.on_leave
    while over and on_leave is not None:
        call = over.popleft()
        if call.was_stepped:
            call.was_stepped = False
            owner = call.owner if service.on_leave_takes_self else ()
            try:
                returned = on_leave(*owner, call.request)
            except BaseException as error:
                _on_leave_failed(node, call, error)
            else:
                if inspect.iscoroutine(returned):
                    return _await_on_leave(service, node, over, call, returned)
    return None


async def _await_on_leave(
    service: Streamer, node: Node, over: deque[StreamCall], call: StreamCall, left: Awaitable[Any]
) -> None:
    try:
        await left
    except Exception as error:
        _on_leave_failed(node, call, error)
    if (rest := call_on_leave(service, node, over)) is not None:
        await rest


def _on_leave_failed(node: Node, call: StreamCall, error: BaseException) -> None:
    """Raise it in the caller or, if that has left or has another error, in the next drain."""
    if call.has_left or call.error is not None:
        new_failure(node, error).report()
    else:
        fail([call], wrap_control_flow(call.name, error))


def run_detached(coroutine: Any) -> None:
    """For an async `on_leave` that no task is left to await."""
    try:
        Context().run(submit, lambda: coroutine, name="on_leave")
    except AioflowError:  # the session has closed
        if (loop := running_loop()) is None:
            asyncio.run(coroutine)
        else:
            loop.create_task(coroutine)
