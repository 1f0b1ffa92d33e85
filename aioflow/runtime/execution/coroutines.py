"""A coroutine instruction as an asyncio task on its stream's loop, and that loop's life."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

import uvloop

from aioflow._platform import reset_lock
from aioflow.runtime.context import running
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import RUNNING, Node
from aioflow.runtime.core.record import record_for_result
from aioflow.runtime.execution.call import failed
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.operations import cancel, finish_running
from aioflow.runtime.session_state import locked, scheduler, state

_STRAY_TASK_TIMEOUT = 1.0
_DESCRIPTORS_OF_A_LOOP = 10

_awaiting_turn: dict[Node, _Driver] = {}  # each entry is used by the thread of its node's loop
_first_loop_lock = threading.RLock()  # guards the write of the flag below
_has_made_a_loop = False
hooks.forked.append(partial(reset_lock, _first_loop_lock))


class _Driver:
    """The task of one node. It awaits the node's turn, which the worker gives with `start`."""

    def __init__(self, node: Node, loop: asyncio.AbstractEventLoop) -> None:
        self._node = node
        self._turn = loop.create_future()
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        task = loop.create_task(self._drive(), name=node.name, context=node.context)
        task.add_done_callback(self._clean_up, context=Context())
        if not locked(partial(self._attach, task)):
            task.cancel()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        state.tasks[self._node] = monotonic()
        if not self._turn.done():
            self._turn.set_result(None)

    def _attach(self, task: asyncio.Task[None]) -> bool:
        node = self._node
        if node.done or node.cancelling:
            return False
        node.task, node.stop = task, partial(cancel_from_any_thread, task)
        return True

    async def _drive(self) -> None:
        await self._turn
        node, coroutine, self._coroutine = self._node, self._coroutine, None
        assert coroutine is not None
        running.set(node)
        value = failure = None
        try:
            if node.cancelling:
                coroutine.close()
                raise asyncio.CancelledError
            value = await coroutine
            node.result = record_for_result(value)
        except BaseException as error:
            asked_for = node.cancelling and isinstance(error, asyncio.CancelledError)
            failure = failed(node, None if asked_for else error)
        end_task(node, value, failure)
        del self, node, failure  # a traceback keeps this frame, and they lead to that traceback

    def _clean_up(self, task: asyncio.Task[None]) -> None:
        """Cancelling the task before its turn cancels the instruction."""
        node = self._node
        _awaiting_turn.pop(node, None)
        if self._coroutine is not None:
            self._coroutine.close()
            end_task(node, None, Failure(scheduler, node, None))
        elif node.state < RUNNING:
            cancel(node)
        node.task = None


def await_turn(node: Node, loop: asyncio.AbstractEventLoop) -> None:
    _awaiting_turn[node] = _Driver(node, loop)


def start(node: Node, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> None:
    (_awaiting_turn.pop(node, None) or _Driver(node, loop)).start(coroutine)


def end_task(node: Node, value: Any, failure: Failure | None) -> None:
    """End a node that is running with no worker. From any thread; only the first call counts."""
    began = state.tasks.pop(node, None)
    if began is not None and (tracer := hooks.tracer) is not None:
        tracer(node, failure, None, began, monotonic())
    finish_running(node, value, failure)


def cancel_from_any_thread(task: asyncio.Future[Any]) -> None:
    with contextlib.suppress(RuntimeError):  # its loop has closed, so it has ended
        task.get_loop().call_soon_threadsafe(task.cancel)


class Unstarted:
    """Carries a coroutine to another stream, and closes it if it is cancelled on the way."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._carried = [coroutine]

    def __call__(self) -> Coroutine[Any, Any, Any]:
        return self._carried.pop()

    def __del__(self) -> None:
        for coroutine in self._carried:
            coroutine.close()


def new_loop() -> asyncio.AbstractEventLoop:
    """Raises `OSError` if descriptors are short."""
    global _has_made_a_loop
    if _has_made_a_loop:
        return uvloop.new_event_loop()
    # For its first loop libuv opens a pipe, and aborts the process if it cannot.
    spare: list[int] = []
    with _first_loop_lock:
        try:
            while len(spare) < _DESCRIPTORS_OF_A_LOOP:
                spare += os.pipe()
        finally:
            for descriptor in spare:
                os.close(descriptor)
        loop = uvloop.new_event_loop()
        _has_made_a_loop = True
        return loop


def run_loop(loop: asyncio.AbstractEventLoop, dismissed: Callable[[], bool]) -> None:
    try:
        while True:
            # Neither user code that stops the loop nor a stray task's exit ends the stream.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
            if dismissed():
                break
        loop.run_until_complete(_end_stray_tasks())
    finally:
        loop.close()


async def _end_stray_tasks() -> None:
    """Cancel the tasks that instructions left behind on this loop."""
    strays = asyncio.all_tasks() - {asyncio.current_task()}
    for task in strays:
        task.cancel()
    if strays:
        await asyncio.wait(strays, timeout=_STRAY_TASK_TIMEOUT)
    await asyncio.get_running_loop().shutdown_asyncgens()
