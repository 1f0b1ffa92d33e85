"""Running one batch: calling the function, and finding by halves the items that make it fail."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from aioflow._platform import drop_our_frames
from aioflow.runtime import (
    USER,
    Callsite,
    Instruction,
    InstructionError,
    WorkGroup,
    add_note,
    choose_queue,
    describe_failures,
    issue,
    locked,
    prepare,
)
from aioflow.serving import results
from aioflow.serving.requests import Request, fail
from aioflow.serving.settings import Settings

if TYPE_CHECKING:
    from aioflow.serving.turn import Turn


@dataclasses.dataclass(frozen=True, slots=True)
class Work:
    function: Callable[..., Any]
    name: str
    origin: Callsite
    settings: Settings


async def answer(turn: Turn, batch: list[Request]) -> None:
    """Give each request a value or an error. The turn delivers the last of them as it ends."""
    work, began = turn.batcher.work, monotonic()
    parts, attempts, failed = [batch], 0, 0
    while parts and not turn.is_cancelled:
        part = [request for request in parts.pop() if not request.bell.done()]
        if not part:
            continue
        turn.deliver_answers()
        attempts += 1
        items = work.settings.padded([request.item for request in part])
        size = len(items)  # the function may change its list
        try:
            returned = await _attempt(turn, part, items)
        except Exception as error:
            drop_our_frames(error)
            if work.settings.retry and len(part) > 1:
                parts += part[len(part) // 2 :], part[: len(part) // 2]
                continue
            fail(part, error)
        else:
            _share_out(work.name, returned, size, part)
        failed += sum(each.error is not None and not each.bell.done() for each in part)
        turn.note_answered(part)
    seconds, retries = monotonic() - began, max(attempts - 1, 0)
    locked(partial(turn.batcher.tally.note_run, seconds, retries=retries, failed=failed))


def _share_out(name: str, returned: Any, size: int, part: list[Request]) -> None:
    try:
        values = results.split(name, returned, size)
    except Exception as error:
        fail(part, error)  # not retried: single items might hide that the function is wrong
    else:
        for request, value in zip(part, values, strict=False):  # the rest answer the padding
            request.value = value


async def _attempt(turn: Turn, part: list[Request], items: list[Any]) -> Any:
    """If it fails, so may all that it issued, and none of that is to be reported as unseen.

    Unlike `af.scope`, its group cancels nothing, as that could spoil a model that all callers
    share, and after a success does not hold the answers back for work that they do not need.
    """
    issued = WorkGroup()
    try:
        return await _call(turn, part, items)
    except Exception as error:
        if others := [each for each in await issued.failures() if each.see() is not error]:
            add_note(
                error, f"{len(others)} more failed in the same batch:\n{describe_failures(others)}"
            )
        raise
    finally:
        issued.close()


async def _call(turn: Turn, part: list[Request], items: list[Any]) -> Any:
    work = turn.batcher.work
    call = partial(work.function, *part[0].owner, items)
    try:
        if turn.batcher.runs_on_callers_loop:
            return await results.finished(await _here(call, part), None)
        return await results.finished(await _on_stream(turn, call, part), work.settings.stream)
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise
        # Something that it awaited was cancelled, which must not end its callers in silence.
        raise InstructionError(f"{work.name} raised {error!r}") from error


async def _here(call: Callable[[], Any], part: list[Request]) -> Any:
    async with asyncio.timeout(None) as deadline:
        with _WhenAllLeave(part, partial(_expire, deadline)):
            return _listed(await call())


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


async def _on_stream(turn: Turn, call: Callable[[], Any], part: list[Request]) -> Any:
    """Not by `submit`, which would swap the tensors among the items for their arrays."""
    work = turn.batcher.work
    queue = choose_queue(work.settings.stream, [], False)
    new = prepare(USER, work.name, _call_and_list, (call,), (), (), queue, work.origin)
    issue(new)
    running: Instruction[Any] = Instruction(new)
    with _WhenAllLeave(part, running.cancel):
        while True:
            try:
                return await running
            except asyncio.CancelledError:
                # Those that wait hear of it now. A function that has started still answers.
                turn.cancel()
                running.cancel()


def _call_and_list(call: Callable[[], Any]) -> Any:
    return _listed(call())


def _listed(returned: Any) -> Any:
    """A generator does its work as it is read, which must be on the stream and in the attempt."""
    return list(returned) if isinstance(returned, Iterator) else returned


class _WhenAllLeave:
    """Calls `stop` if every caller goes during the block. `contextlib` trips on frozen errors."""

    def __init__(self, part: Sequence[Request], stop: Callable[[], object]) -> None:
        self._part, self._stop = part, stop

    def __enter__(self) -> None:
        for request in self._part:
            request.on_leave = self._check
        self._check()

    def __exit__(self, *exception: object) -> None:
        for request in self._part:
            request.on_leave = None

    def _check(self) -> None:
        if all(request.bell.done() for request in reversed(self._part)):
            self._stop()
