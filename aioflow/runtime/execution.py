"""Calling an instruction's function or coroutine and catching how it ends. Runs on its stream."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any

from aioflow.runtime import scheduler
from aioflow.runtime.context import SPENT, running
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import change, flush, hooks, ledger, lock

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction


def call(instruction: Instruction[Any]) -> tuple[Any, Failure | None]:
    """Call the function, unless something that it reads is spoilt."""
    function, args, inputs = instruction._function, instruction._args, instruction._inputs
    instruction._function, instruction._args = tuple, ()
    if instruction._reads:
        for record in instruction._reads:
            if record.failure is not None:
                # A function that stands for many ops spoils only the writes that are affected.
                if (salvage := getattr(type(function), "_aioflow_salvage", None)) is not None:
                    return _salvaged(instruction, salvage, function, *args)
                return None, record.failure.passed_to(instruction)
    for source in inputs:
        if source._failure is not None:
            return None, source._failure.passed_to(instruction)
    if instruction._writes:
        for record in instruction._writes:
            record.failure = None
    try:
        if inputs and args is inputs:
            return instruction._context.run(function, source._value), None
        return instruction._context.run(function, *args), None
    except BaseException as error:
        return None, _failed(instruction, error)


async def drive(instruction: Instruction[Any], coroutine: Coroutine[Any, Any, Any]) -> None:
    """The task of a coroutine instruction."""
    value = failure = None
    running.set(instruction)
    began = ledger.coroutines[instruction] = monotonic()
    with lock:
        instruction._task = asyncio.current_task()
        cancelled = instruction._cancelling
    flush()
    try:
        if cancelled:
            coroutine.close()
            raise asyncio.CancelledError
        value = await coroutine
    except BaseException as error:
        asked_for = instruction._cancelling and isinstance(error, asyncio.CancelledError)
        failure = _failed(instruction, None if asked_for else error)
    instruction._context, instruction._task = SPENT, None
    instruction._lane.completed += 1
    ledger.coroutines.pop(instruction, None)
    if (tracer := hooks.tracer) is not None:
        tracer(instruction, failure, None, began, monotonic())
    end = scheduler.finish if instruction._lane.launcher is None else scheduler.launch
    change(end, instruction, value, failure, None)


class Unstarted:
    """Carries a coroutine to another stream, and closes it if it is cancelled on the way."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._carried = [coroutine]

    def __call__(self) -> Coroutine[Any, Any, Any]:
        return self._carried.pop()

    def __del__(self) -> None:
        for coroutine in self._carried:
            coroutine.close()


def _salvaged(instruction: Instruction[Any], *call: Any) -> tuple[Any, Failure | None]:
    try:
        return instruction._context.run(*call), None
    except BaseException as error:
        return None, _failed(instruction, error)


def _failed(instruction: Instruction[Any], error: BaseException | None) -> Failure:
    launcher = instruction._lane.launcher
    if launcher and error is not None and (fault := launcher.explain(instruction, error)):
        return fault
    failure = Failure(instruction, error)
    if not (failure.is_cancellation and instruction._cancelling):
        failure.record_unseen()
    return failure
