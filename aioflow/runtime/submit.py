"""`af.submit`: any function as an instruction. The work is done, compiled, in `submission`."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar, overload

from aioflow.runtime.arguments import Operand
from aioflow.runtime.instruction import Instruction, Resource
from aioflow.runtime.stream import Stream
from aioflow.runtime.submission import issue_call

Result = TypeVar("Result")
Read = Operand | Resource | Instruction[Any] | asyncio.Future[Any] | concurrent.futures.Future[Any]
Reads = Iterable[Read] | Read
Writes = Iterable[Operand | Resource] | Operand | Resource


@overload
def submit(
    fn: Callable[..., Coroutine[Any, Any, Result]],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
    priority: float = 0,
) -> Instruction[Result]: ...
@overload
def submit(
    fn: Callable[..., Result],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
    priority: float = 0,
) -> Instruction[Result]: ...
def submit(
    fn: Callable[..., Any],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
    priority: float = 0,
) -> Instruction[Any]:
    """Run `fn(*args)` on a stream's thread once what it touches is ready; returns at once.

    `fn` is a function or coroutine function, and sees the caller's context variables. A tensor
    argument arrives as the device's array, read-only unless it is in `writes`; an instruction
    arrives as its result. Both are also found inside lists, tuples, dicts and a
    `functools.partial`, which is the way to pass keywords. `reads` may also list instructions, and
    asyncio or concurrent futures, to wait for. A future passed as an argument arrives as itself.
    Return a copy rather than a view of an array, which later writes would change.

    A coroutine is a named `asyncio.Task` on its stream's loop from its issue. As under `to_thread`,
    a plain function on the pool sees no running loop; if it blocks on an instruction, the pool adds
    a thread meanwhile.

    `fn` may issue and await further work. Work on something that it declared takes its place in the
    order, so its successors wait for that too; writing what it declared only as read raises
    `DeadlockError`. So does a wait that could never end, within a second if it goes through a task,
    `asyncio.wait`, a batched function or a loader. Your own events and queues are not checked.

    Among ready work, a lower `priority` goes first. What the call waits for becomes as urgent, and
    what `fn` issues starts with its priority. It interrupts nothing and never changes a result.
    """
    return Instruction(issue_call(fn, args, reads, writes, stream, name, priority))
