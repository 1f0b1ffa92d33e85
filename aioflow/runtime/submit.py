"""`af.submit`: any function as an instruction."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from inspect import CO_COROUTINE
from types import FunctionType
from typing import Any, TypeVar, overload

from aioflow.runtime.arguments import PLAIN, Binding, Late, Operand, call_loaded, call_with_result
from aioflow.runtime.context import entered_stream
from aioflow.runtime.instruction import Instruction, build
from aioflow.runtime.issuing import issue
from aioflow.runtime.lane import Lane, coroutine_lane, cpu_pool
from aioflow.runtime.ledger import ledger
from aioflow.runtime.origin import capture
from aioflow.runtime.resource import Resource
from aioflow.runtime.scheduler import link, link_behind_input
from aioflow.runtime.states import USER
from aioflow.runtime.stream import Stream

Result = TypeVar("Result")
Reads = Iterable[Operand | Resource | Instruction[Any]] | Operand | Resource | Instruction[Any]
Writes = Iterable[Operand | Resource] | Operand | Resource

_NOTHING = ()
_NO_RECORDS: tuple[Resource, ...] = ()


@overload
def submit(
    fn: Callable[..., Coroutine[Any, Any, Result]],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
) -> Instruction[Result]: ...
@overload
def submit(
    fn: Callable[..., Result],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
) -> Instruction[Result]: ...
def submit(
    fn: Callable[..., Any],
    *args: Any,
    reads: Reads = (),
    writes: Writes = (),
    stream: Stream | None = None,
    name: str | None = None,
) -> Instruction[Any]:
    """Run `fn(*args)` on a stream's thread once what it touches is ready; returns at once.

    `fn` is a function or coroutine function, and sees the caller's context variables. A tensor
    argument arrives as the device's array, read-only unless it is in `writes`; an instruction
    arrives as its result. Both are also found inside lists, tuples, dicts and a
    `functools.partial`, which is the way to pass keywords.
    """
    if not ledger.started:
        ledger.start()
    if type(fn) is FunctionType:
        is_coroutine, own_name = fn.__code__.co_flags & CO_COROUTINE, fn.__name__
        flat = True
    else:
        is_coroutine, own_name = _identify(fn)
        flat = not isinstance(fn, partial)
    if name is None:
        name = own_name
    elif not isinstance(name, str):
        raise TypeError(f"submit: name must be a string, not {type(name).__name__}")
    # A flat call has numbers, text, instructions and resources only. It needs no search and no
    # `Binding`, which saves 8 µs.
    read, written = _NO_RECORDS, _NO_RECORDS
    if reads is not _NOTHING:
        flat = flat and (read := _resources(reads)) is not _NO_RECORDS
    if writes is not _NOTHING:
        flat = flat and (written := _resources(writes)) is not _NO_RECORDS
    inputs: tuple[Instruction[Any], ...] = ()
    for arg in args:
        if type(arg) is Instruction and not inputs:
            inputs = (arg,)
        elif type(arg) not in PLAIN:
            flat = False
    place = link
    if not flat:
        new = _bind(fn, args, reads, writes, stream, name, is_coroutine)
    else:
        if stream is None and not is_coroutine and entered_stream.get() is None:
            lane = cpu_pool
        else:
            lane = choose_lane(stream, (), is_coroutine)
        new = build(USER, name, fn, args, read, written, lane, capture())
        if inputs:
            if len(args) == 1:
                new._inputs = args
            else:
                new._function, new._args, new._inputs = call_with_result, (fn, *args), inputs
            if read is written:
                place = link_behind_input
    if is_coroutine:
        new._is_coroutine = True
    issue(new, place)
    return new


def _resources(declared: Any) -> tuple[Resource, ...]:
    """`declared` as a tuple if it lists resources and nothing else."""
    if type(declared) is not list and type(declared) is not tuple:
        return _NO_RECORDS
    for each in declared:
        if type(each) is not Resource:
            return _NO_RECORDS
    return (*declared,)


def _bind(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    reads: Reads,
    writes: Writes,
    stream: Stream | None,
    name: str,
    is_coroutine: int,
) -> Instruction[Any]:
    bound = Binding()
    if writes is not _NOTHING:
        bound.declare(writes, write=True)
    if reads is not _NOTHING:
        bound.declare(reads, write=False)
    call: list[Any] = [bound.scan(fn) if isinstance(fn, partial) else fn, *map(bound.scan, args)]
    function = call_loaded if Late in map(type, call) else call.pop(0)
    lane = choose_lane(stream, bound.operands, is_coroutine)
    new = build(USER, name, function, call, bound.reads, bound.writes, lane, capture(2))
    new._inputs = bound.inputs
    return new


def choose_lane(stream: Stream | None, operands: Sequence[Operand], is_coroutine: int) -> Lane:
    """Work on a GPU's tensors runs on that GPU: on the current stream only if that is there too."""
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"submit: stream must be an af.Stream, not {type(stream).__name__}")
    gpu = None
    for operand in operands:
        if operand.device._new_launcher is not None:
            if gpu not in (None, operand.device):
                raise ValueError(f"submit: tensors are on both {gpu} and {operand.device}")
            gpu = operand.device
    if stream is not None and gpu not in (None, stream.device):
        raise ValueError(f"submit: {stream!r} cannot work on a tensor on {gpu}")
    if (
        stream is None
        and (entered := entered_stream.get())
        and gpu in (None, entered.stream.device)
    ):
        stream = entered.stream
    if stream is not None:
        return stream._open_lane()
    if gpu is not None:
        lane: Lane = gpu._lane
        return lane
    return coroutine_lane if is_coroutine else cpu_pool


def _identify(fn: Any) -> tuple[int, str]:
    """Whether `fn` is known to give a coroutine, and its name."""
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
            raise TypeError(
                f"submit: got a coroutine; pass the function, as in submit({fn.__name__}, ...)"
            )
        raise TypeError(f"submit: fn must be callable, not {type(fn).__name__}")
    while isinstance(fn, partial):
        fn = fn.func
    function = getattr(fn, "__func__", fn)
    if type(function) is FunctionType:
        return bool(function.__code__.co_flags & CO_COROUTINE), function.__name__
    name = getattr(fn, "__name__", None)
    return False, name if isinstance(name, str) else type(fn).__name__
