"""Cancelling a request's work when its HTTP client goes, under any ASGI framework."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar

from aioflow.runtime import AioflowError, type_name

Result = TypeVar("Result")
Receive = Callable[[], Awaitable[Mapping[str, Any]]]


class HasReceive(Protocol):
    @property
    def receive(self) -> Receive: ...


class ClientDisconnected(AioflowError, ConnectionError):
    """The HTTP client went before its answer was ready."""


async def while_connected(request: HasReceive | Receive, work: Awaitable[Result]) -> Result:
    """Await `work`, but cancel it and raise `ClientDisconnected` if the client goes first.

    `request` is Starlette's or FastAPI's, or an ASGI `receive` function. Read its body first: what
    is left of that is discarded.
    """
    receive: Any = getattr(request, "receive", request)
    if not callable(receive):
        if asyncio.iscoroutine(work):
            work.close()
        raise TypeError(
            f"while_connected: expected a request or an ASGI receive, not {type_name(request)}"
        )
    working = asyncio.ensure_future(work)
    leaving = asyncio.create_task(_until_disconnected(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        leaving.result()
        raise ClientDisconnected("the client disconnected")
    finally:
        working.cancel()
        leaving.cancel()


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)
