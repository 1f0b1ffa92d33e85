"""`af.after`, and tasks on a user's loop, as nodes. `external` keeps track of them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from aioflow._platform import running_loop, uninterrupted
from aioflow.runtime.arguments import is_future
from aioflow.runtime.context import running
from aioflow.runtime.core.node import USER, Node
from aioflow.runtime.errors import type_name
from aioflow.runtime.execution import external
from aioflow.runtime.execution.coroutines import cancel_from_any_thread, end_task
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.issuing import issue_unthrottled, prepare
from aioflow.runtime.session_state import after_unlock, get_options

Result = TypeVar("Result")


def after(
    future: asyncio.Future[Result] | concurrent.futures.Future[Result] | Instruction[Result], /
) -> Instruction[Result]:
    """An instruction that ends as an asyncio future or task, or a concurrent future, does.

    Pass it to `af.submit` to get the future's result as an argument. Cancelling it, or the scope
    around it, leaves the future alone.
    """
    if isinstance(future, Instruction):
        return future
    if not is_future(future):
        hint = "; make it a task first" if asyncio.iscoroutine(future) else ""
        raise TypeError(f"after: expected a future or a task, not {type_name(future)}{hint}")
    return Instruction(follow_future(future))


def follow_future(future: Any) -> Node:
    get_options()
    name = future.get_name() if isinstance(future, asyncio.Task) else "a future"
    new = prepare(USER, name, None, (), (), (), external.caller_queue)
    uninterrupted(_follow, new, future)
    return new


def run_as_task(new: Node, then: Callable[[], object]) -> None:
    """Issue `new`, prepared on `caller_queue`, as a task on the running loop. It depends on nothing
    and reports its own failures. `then` is called on that loop once the task has ended."""
    coroutine = new.function(*new.args)
    new.drop_call()
    new.context.run(running.set, new)
    # Not by `create_task`, whose factory might run it before it has its place.
    task = new.task = asyncio.Task(coroutine, name=new.name, context=new.context)
    task.add_done_callback(partial(_task_ended, new, then), context=Context())
    # Before the issue rather than as part of it, which saves putting off signals. If the issue is
    # interrupted, the task's end undoes it.
    external.begin(new, partial(cancel_from_any_thread, task))
    try:
        issue_unthrottled(new, True)
    except Exception:
        task.cancel()
        raise


def release_if_stalled(node: Node, blocks: bool) -> None:
    """Under the lock: someone has begun to wait for a node of `run_as_task`.

    If its loop is stopped, or is the one that the waiter `blocks`, that wait would never end. The
    node then leaves the order, and its task carries on whenever the loop does.
    """
    if node.task is not None:
        loop = node.task.get_loop()
        if not loop.is_running() or (blocks and loop is running_loop()):
            after_unlock(partial(end_task, node, None, None))


def _follow(new: Node, future: Any) -> None:
    ended = partial(external.end_as, new)

    def stop() -> None:
        ended(future)
        if asyncio.isfuture(future):  # a long-lived one must not collect callbacks
            _on_its_loop(future, partial(future.remove_done_callback, ended))

    issue_unthrottled(new, True, partial(external.begin, new, stop, future))
    if new.done:
        return
    if future.done():
        ended(future)
    elif asyncio.isfuture(future):
        _on_its_loop(future, partial(future.add_done_callback, ended, context=Context()))
    else:
        future.add_done_callback(ended)


def _on_its_loop(future: asyncio.Future[Any], action: Callable[[], object]) -> None:
    if (loop := future.get_loop()) is running_loop():
        action()
    else:
        with contextlib.suppress(RuntimeError):  # it has closed, which a wait finds out
            loop.call_soon_threadsafe(action, context=Context())


def _task_ended(node: Node, then: Callable[[], object], task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and isinstance(error := task.exception(), Exception):
        task.get_loop().call_exception_handler({"message": node.name, "exception": error})
    end_task(node, None, None)
    node.task = None
    then()
