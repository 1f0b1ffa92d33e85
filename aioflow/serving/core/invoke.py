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

    If it fails, failures of the work that it issued go in a note on its error, not to a drain. If
    it succeeds, only its writes to persistent tensors are waited for. Unlike `af.scope`, this
    cancels none of that work, which could spoil a model that all callers share.
    """
    issued = WorkGroup()
    try:
        try:
            if task.dispatcher.loop is None:
                returned = await _on_stream(task, function, size)
            else:
                returned = await _on_callers_loop(task, function)
            # Before `finish`, which would blame one request for a failure that affects them all.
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


async def _on_callers_loop(task: Task, function: Callable[[], Any]) -> Any:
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
    """Run it as an instruction. Not by `submit`, which would turn tensor items into arrays."""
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
                # Queued calls fail now. A plain function that has started still gives its results.
                change(task.cancel_calls)
                running.cancel()
    finally:
        task.stop = None
