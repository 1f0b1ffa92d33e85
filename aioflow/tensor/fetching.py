"""Handing a tensor's value to its user.

A fetch is a reader like any other, so it sees every write issued before it and none issued after.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from types import coroutine
from typing import Any

from aioflow.devices import CPU
from aioflow.devices.interface import Array, assign
from aioflow.runtime.context import enclosing_instruction
from aioflow.runtime.instruction import Instruction, build
from aioflow.runtime.issuing import issue
from aioflow.runtime.ledger import effects, flush, ledger, lock
from aioflow.runtime.states import COLLECTIVE, FETCH
from aioflow.tensor import moving
from aioflow.tensor.storage import Buffer, Source
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import tracer

COLLECTIVE_SNAPSHOT = 4096  # bytes up to which a collective ends with a copy of what it wrote
_COPIED_IN_CALLER = 256 << 10  # bytes; about 20 µs
_HELD_BY_ONE_TENSOR = 2  # and by the argument of `getrefcount`


def is_settled(buffer: Buffer) -> bool:
    """Whether all writes issued so far have ended. Raises the failure if it is spoilt."""
    if buffer.writer is not None or ledger.deferred:
        return False
    if (failure := buffer.failure) is not None:
        raise failure.see()
    return True


def value(tensor: Tensor, *, last_reference: bool) -> Array | Instruction[Array]:
    """A copy that is the caller's own, or the instruction that will make it."""
    if (trace := tracer.get()) is not None:
        trace.refuse("read a tensor's value")
    if tensor.device is not CPU:
        tensor = moving.staged_on_host(tensor, FETCH)
    buffer, source = tensor._buffer, tensor._view or tensor._buffer
    if ledger.closed and is_settled(buffer):
        return source.array.copy()
    if 0 <= tensor._latest_spec().nbytes <= _COPIED_IN_CALLER:
        try:
            with lock:
                if is_settled(buffer):
                    return source.array.copy()
        finally:
            if effects:
                flush()
    small = tensor._view is None and 0 <= buffer.spec.nbytes <= COLLECTIVE_SNAPSHOT
    if small and (collective := _last_collective(buffer)) is not None:
        return collective
    no_views = tensor._view is None and sys.getrefcount(tensor._claim) == _HELD_BY_ONE_TENSOR
    return _fetch(buffer, _give_away if last_reference and no_views else _copy, source)


def barrier(tensor: Tensor) -> Instruction[Any] | None:
    """An instruction that ends when the tensor is ready, or None if it is. Raises if spoilt."""
    if (trace := tracer.get()) is not None:
        trace.refuse("wait for a tensor, or ask for a shape or dtype that depends on data")
    buffer = tensor._buffer
    return None if is_settled(buffer) else _last_collective(buffer) or _fetch(buffer, lambda: None)


@coroutine
def await_fetch(fetch: Instruction[Any]) -> Generator[Any, None, Any]:
    try:
        return own(fetch, (yield from fetch.__await__()))
    finally:
        fetch.cancel()  # nobody else can want it, and a collective ignores this


def own(fetch: Instruction[Any], result: Array) -> Array:
    """Several may be waiting for one collective's snapshot."""
    return result.copy() if fetch._kind == COLLECTIVE and result is not None else result


def _last_collective(buffer: Buffer) -> Instruction[Array] | None:
    """Waiting for that itself, and not for a fetch behind it, saves 30 µs."""
    writer = buffer.writer
    if writer is None or writer._kind != COLLECTIVE or ledger.deferred or enclosing_instruction():
        return None
    return writer


def _fetch(buffer: Buffer, function: Callable[..., Any], *args: Any) -> Instruction[Any]:
    writer = buffer.writer
    # The writer's thread is awake when the value is ready, which saves waking another.
    near = writer is not None and not writer._lane.new_launcher and not enclosing_instruction()
    lane = writer._lane if writer is not None and near else CPU._lane
    fetch = build(FETCH, "a tensor", function, args, (buffer,), (), lane, [])
    issue(fetch)
    return fetch


def _give_away(buffer: Buffer) -> Array:
    """The array of a tensor that is about to be dropped needs no copy, unless others read it."""
    return buffer.array if buffer.has_one_reader() else _copy(buffer)


def _copy(source: Source) -> Array:
    array = source.array
    out = CPU._empty(array.shape, array.dtype)
    CPU._map(assign, (array,), out)
    return out
