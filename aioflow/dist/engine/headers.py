"""Builds a call's header, and prepares its arrays.

All that can fail on one rank alone, such as an allocation, happens here, before the header is sent.
So the header can carry the failure to the other ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

from aioflow.devices import CPU
from aioflow.devices.dtypes import dtype_to_text
from aioflow.devices.interface import Array
from aioflow.dist import arithmetic, errors
from aioflow.dist.call import ANY_LENGTH, Call, Header
from aioflow.dist.transports import cpu
from aioflow.runtime import Callsite, locate, new_failure

_MAX_CACHED_LINES = 1024
_lines: dict[tuple[CodeType | int, ...], str] = {}  # guarded by the engine's mutex


def header_for(call: Call, serial: int, prepare_gpu: Callable[[Call], bytes | None]) -> Header:
    """If preparing fails, this sets the call's `failure` and the header's `problem`."""
    assert call.instruction is not None
    line = _line(call.instruction.callsite)
    signature: tuple[object, ...] = call.alias, "", (), "", False
    payload = rows = None
    problem = call.rejection
    if call.failure is not None:
        problem = f"its input is spoilt, as {call.failure.summary()}"
    elif problem is None and call.source is not None:
        try:
            source = call.source.array
            shape, detail = source.shape, call.reduction
            if call.root is not None:
                detail = f"{detail}, root={call.group.ranks[call.root]}".removeprefix(", ")
            if call.is_uneven:
                rows = call.sent_rows or shape[:1] * call.group.size, call.expected_rows
                shape = (ANY_LENGTH, *shape[1:])
            signature = (
                call.alias,
                detail,
                shape,
                dtype_to_text(source.dtype),
                call.device is not CPU,
            )
            payload = _prepare(call, source, prepare_gpu)
        except Exception as error:
            call.failure = new_failure(call.instruction, error)
            call.failure.report()
            problem = f"{type(error).__name__}: {error}"
    return Header(serial, signature, line, problem and errors.truncate(problem), payload, rows)


def _prepare(
    call: Call, source: Array, prepare_gpu: Callable[[Call], bytes | None]
) -> bytes | None:
    if call.group.size == 1:  # a message to this rank itself, which its issuer has copied
        return source  # type: ignore[no-any-return]
    buffer, target = call.buffer, None
    if buffer is not None and call.target is not None:
        result = arithmetic.result_of(call, source.shape, source.dtype)
        if result is None:
            pass  # it is allocated once the other ranks' lengths are known
        elif buffer.array is not None:
            target = call.target.array
            arithmetic.check_out(call, result, (target.shape, target.dtype))
        elif call.device is CPU:
            buffer.fill(target := CPU._empty(*result))
    return cpu.prepare(call, source, target) if call.device is CPU else prepare_gpu(call)


def _line(where: Callsite) -> str:
    key = tuple(where[:2])
    if key not in _lines:
        if len(_lines) >= _MAX_CACHED_LINES:
            _lines.clear()
        _lines[key] = errors.truncate(locate(where) or "an unrecorded line")
    return _lines[key]
