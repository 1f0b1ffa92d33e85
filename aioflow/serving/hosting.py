"""An instruction that runs as a task on its callers' loop, rather than on a stream's.

An async function's connections and locks belong to that loop. The session sees the instruction as
running, so it is listed, waited for and cancelled like any other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from aioflow.runtime import scheduler
from aioflow.runtime.context import SPENT, running
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import change, effects, hooks, ledger
from aioflow.runtime.states import NEW, RUNNING
from aioflow.runtime.wakeups import ThreadWakeup

_callers = Lane("caller", None)  # it never has a thread


def run_on_this_loop(instruction: Instruction[Any], on_end: Callable[[], None]) -> None:
    """Start a coroutine instruction that depends on nothing and reports its own failures."""
    context, coroutine = instruction._context, instruction._function()
    instruction._function, instruction._context = tuple, SPENT
    context.run(running.set, instruction)
    # Not by `create_task`, whose factory might run it before it has its place.
    task = instruction._task = asyncio.Task(coroutine, name=instruction.name, context=context)
    task.add_done_callback(partial(_ended, instruction, on_end), context=Context())
    change(_admit, instruction)


def let_go_if_stalled(instruction: Instruction[Any]) -> None:
    """Someone has begun to wait for it. Called under the lock.

    If its loop is stopped, or is the one that the waiter blocks, that wait would never end. The
    instruction then leaves the order, and its task carries on whenever the loop does.
    """
    if (task := instruction._task) is None or not instruction._waiters:
        return
    loop = task.get_loop()
    blocks = isinstance(instruction._waiters[-1], ThreadWakeup)
    if not loop.is_running() or (blocks and loop is asyncio._get_running_loop()):
        effects.append(partial(change, _finish, instruction))


def _admit(instruction: Instruction[Any]) -> None:
    ledger.coroutines[instruction] = monotonic()
    if instruction._state == NEW:  # no call in this block, so an interrupt cannot count it twice
        ledger.issued = instruction._number = ledger.issued + 1
        instruction._root = instruction._root or instruction._number
        instruction._lane, instruction._state = _callers, RUNNING
        ledger.pending[instruction] = None
        _callers.pending += 1


def _ended(
    instruction: Instruction[Any], on_end: Callable[[], None], task: asyncio.Task[Any]
) -> None:
    began = ledger.coroutines.get(instruction)
    if began is not None and (tracer := hooks.tracer) is not None:
        tracer(instruction, None, None, began, monotonic())
    if not task.cancelled() and isinstance(error := task.exception(), Exception):
        task.get_loop().call_exception_handler({"message": instruction.name, "exception": error})
    change(_finish, instruction)
    instruction._task = None
    on_end()


def _finish(instruction: Instruction[Any]) -> None:
    ledger.coroutines.pop(instruction, None)
    if instruction._state == RUNNING:
        scheduler.finish(instruction, None, None, None)
