"""From the arguments of `af.submit` to an issued node."""

from __future__ import annotations

import inspect
import math
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any, Final

from aioflow.runtime.arguments import Binding, call_loaded
from aioflow.runtime.context import current_stream, entered_stream
from aioflow.runtime.core.node import USER, WAITING, Node
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.errors import type_name
from aioflow.runtime.execution.futures import follow_future
from aioflow.runtime.execution.worker import coroutine_queue, cpu_queue, create_task_early
from aioflow.runtime.issuing import issue, prepare, queue_of
from aioflow.runtime.session_state import get_options, state
from aioflow.runtime.stream import Stream

_CO_COROUTINE: Final[int] = inspect.CO_COROUTINE
# The defaults of `submit`, compared by identity to skip checking them.
_NOTHING: Final[Any] = ()
_DEFAULT_PRIORITY: Final[Any] = 0
_Function: Final[Any] = FunctionType
_Partial: Final[Any] = partial
_entered_stream: Final[Any] = entered_stream.get


def issue_call(
    fn: Any, args: tuple[Any, ...], reads: Any, writes: Any, stream: Any, name: Any, priority: Any
) -> Node:
    if not state.started:
        get_options()
    function = fn if type(fn) is _Function else _underlying(fn)
    is_coroutine = type(function) is _Function and bool(function.__code__.co_flags & _CO_COROUTINE)
    if name is None:
        name = getattr(function, "__name__", None)
        name = name if isinstance(name, str) else type(function).__name__
    elif not isinstance(name, str):
        raise TypeError(f"submit: name must be a string, not {type_name(name)}")
    rank = 0.0 if priority is _DEFAULT_PRIORITY else _checked_priority(priority)
    bound = Binding()
    if writes is not _NOTHING:
        bound.declare(writes, True)
    if reads is not _NOTHING:
        bound.declare(reads, False)
    call = [fn if function is fn or not isinstance(fn, _Partial) else bound.scan(fn)]
    for arg in args:
        call.append(bound.scan(arg))
    queue = choose_queue(stream, bound.operands, is_coroutine)
    for future in bound.futures:
        bound.inputs.append(follow_future(future))
    new = prepare(
        USER,
        name,
        call_loaded,
        tuple(call),
        tuple(bound.reads),
        tuple(bound.writes),
        queue,
        None,
        tuple(bound.inputs),
    )
    new.is_coroutine = is_coroutine
    if rank != 0.0:
        new.priority = rank
    issue(new)
    if is_coroutine and new.state == WAITING:
        create_task_early(new)
    return new


def choose_queue(stream: Any, operands: list[Any], is_coroutine: bool) -> RunQueue:
    """Work on a GPU's tensors runs on that GPU: on the current stream only if that is there too."""
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"submit: stream must be an af.Stream, not {type_name(stream)}")
    gpu: Any = None
    for operand in operands:
        if operand.device._new_launcher is not None:
            if gpu not in (None, operand.device):
                raise ValueError(f"submit: tensors are on both {gpu} and {operand.device}")
            gpu = operand.device
    if stream is not None and gpu not in (None, stream.device):
        raise ValueError(f"submit: {stream!r} cannot work on a tensor on {gpu}")
    if stream is None and _entered_stream() is not None:
        current: Any = current_stream()
        stream = current if current is not None and gpu in (None, current.device) else None
    if stream is not None:
        return queue_of(stream)
    if gpu is not None:
        queue: RunQueue = gpu._queue
        return queue
    return coroutine_queue if is_coroutine else cpu_queue


def _checked_priority(priority: Any) -> float:
    number: Any = priority
    if not isinstance(priority, Real):
        raise TypeError(f"submit: priority must be a number, not {type_name(priority)}")
    if not math.isfinite(number):
        raise ValueError(f"submit: priority must be finite, not {number}")
    return float(number)


def _underlying(fn: Any) -> Any:
    """The function behind partials and bound methods: it has the name, and may be `async`."""
    if not callable(fn):
        if inspect.iscoroutine(fn):
            coroutine: Any = fn
            coroutine.close()
            raise TypeError(
                "submit: got a coroutine; pass the function, "
                f"as in submit({coroutine.__name__}, ...)"
            )
        raise TypeError(f"submit: fn must be callable, not {type_name(fn)}")
    inner: Any = fn
    while isinstance(inner, _Partial):
        inner = inner.func
    function = getattr(inner, "__func__", inner)
    return function if type(function) is _Function else inner
