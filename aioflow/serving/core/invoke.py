"""Calling the user's function once, where it belongs, and collecting what that issues."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aioflow.runtime import (
    USER,
    Instruction,
    InstructionError,
    WorkGroup,
    add_note,
    change,
    choose_queue,
    describe_failures,
    issue,
    pool_of,
    prepare,
    private_pool,
)
from aioflow.serving.core.dispatcher import Task


async def attempt(
    task: Task, function: Callable[[], Any], finish: Callable[[Any], Awaitable[Any]], size: int
) -> Any:
    """`await finish(function())`, for `size` items. `task.stop` cancels the function meanwhile.

    If it fails, so may all that it issued, and none of that is to be reported as unseen. Unlike
    `af.scope`, its group cancels nothing, as that could spoil a model that all callers share, and
    after a success holds the answers back only for writes to persistent tensors.
    """
    issued = WorkGroup()
    try:
        try:
            if task.dispatcher.loop is None:
                returned = await _on_stream(task, function, size)
            else:
                returned = await _here(task, function)
            # First, as `finish` may take a failure that spoils all the answers for that of one.
            await issued.check_persistent_writes()
            returned = await finish(returned)
            await issued.check_persistent_writes()  # by an instruction that it returned
            return returned
        except asyncio.CancelledError as error:
            if (current := asyncio.current_task()) is not None and current.cancelling():
                raise
            # Something that it awaited was cancelled, which must not end its callers in silence.
            raise InstructionError(f"{task.dispatcher.service.name} raised {error!r}") from error
    except Exception as error:
        if others := [each for each in await issued.failures() if each.see() is not error]:
            where = f"the same {task.dispatcher.unit}"
            add_note(error, f"{len(others)} more failed in {where}:\n{describe_failures(others)}")
        raise
    finally:
        issued.close()


async def _here(task: Task, function: Callable[[], Any]) -> Any:
    async with asyncio.timeout(None) as deadline:
        task.stop = partial(_expire, deadline)
        try:
            return await function()
        finally:
            task.stop = None


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


async def _on_stream(task: Task, function: Callable[[], Any], size: int) -> Any:
    """Not by `submit`, which would swap the tensors among the items for their arrays."""
    service = task.dispatcher.service
    queue = choose_queue(stream := service.settings.stream, [], False)
    if stream is not None:
        private_pool.set(pool_of(stream))
    new = prepare(USER, service.name, function, (), (), (), queue, service.origin)
    new.batch_size = size
    issue(new)
    running: Instruction[Any] = Instruction(new)
    task.stop = running.cancel
    try:
        task.dispatcher.stop_if_unwanted(task)
        while True:
            try:
                return await running
            except asyncio.CancelledError:
                # Those that wait hear of it now. A function that has started still answers.
                change(task.cancel_calls)
                running.cancel()
    finally:
        task.stop = None
