"""Turns a call's arguments into an instruction, and queues that for the progress engine."""

from __future__ import annotations

import inspect
import sys
import threading
from functools import partial
from typing import Any

from aioflow._platform import frames_of_threads, users_frame
from aioflow.devices import CPU
from aioflow.dist import arithmetic, groups
from aioflow.dist.call import Call, Route
from aioflow.dist.engine import lifecycle
from aioflow.dist.ordering.issue_order import UNKEYED_ORDER
from aioflow.dist.ordering.mailbox import ANY_SENDER
from aioflow.dist.transports import connecting, cpu
from aioflow.dist.transports.interface import KEYED, ORDERED, POINT_TO_POINT
from aioflow.runtime import (
    COLLECTIVE,
    Callsite,
    Node,
    capture_callsite,
    issue,
    issue_and_poll_here,
    prepare,
    state,
    type_name,
)
from aioflow.tensor import Buffer, Spec, Tensor, queue_for, spec_of, tensor_on

Key = str | int | tuple["Key", ...]

_MAX_LABEL = 120


def collective(name: str, group: groups.Group, key: Key | None) -> Call:
    if key is None:
        return Call(name, group, Route(ORDERED, UNKEYED_ORDER, group._id))
    channel, label = _channel(name, group._id, key)
    return Call(name, group, Route(KEYED, channel, channel, label))


def message(name: str, sender: int, receiver: int, key: Key | None) -> Call:
    pair = groups.pair(sender, receiver)
    channel, label = _channel(name, pair._id, key)
    order = channel + name  # a rank's sends to itself must not queue behind its own recv
    return Call(name, pair, Route(POINT_TO_POINT, order, channel, label))


def message_from_any(group: groups.Group, key: Key) -> Call:
    """A `recv` for a key that only the ranks of `group` send with."""
    channel, label = _channel("recv", ANY_SENDER, key)
    return Call("recv", group, Route(POINT_TO_POINT, channel, channel, label))


def result_spec(call: Call, t: Tensor, out: Tensor | None) -> Spec:
    """Raises if the shapes known now rule the call out."""
    spec = t._latest_spec()
    result = None
    if spec.shape is not None and spec.dtype is not None:
        result = arithmetic.result_of(call, spec.shape, spec.dtype)
    if call.reduction in ("min", "max") and spec.dtype is not None and spec.dtype.kind == "c":
        raise TypeError(f"{call.name}: complex numbers have no {call.reduction}")
    if out is None:
        shape, dtype = result or (None, None)
        return spec_of(shape, dtype, spec.device)
    if out.device is not spec.device:
        raise ValueError(f"{call.name}: the tensor is on {spec.device}, but out on {out.device}")
    known = out._latest_spec()
    if result is not None and known.shape is not None and known.dtype is not None:
        arithmetic.check_out(call, result, (known.shape, known.dtype))
    return known


def exchange(
    call: Call, t: Tensor | None, result: Spec | Tensor, *, overlap: bool = True
) -> Tensor:
    """Issue `call`, which reads `t` and fills `result`, or a new tensor of that spec."""
    out = result if isinstance(result, Tensor) else tensor_on(Buffer(result))
    fill(call, t, out, is_new=out is not result, overlap=overlap)
    return out


def fill(call: Call, t: Tensor | None, out: Tensor, *, is_new: bool, overlap: bool = True) -> Node:
    buffer = call.buffer = out._buffer
    call.target, call.device = out._view or buffer, out.device
    # A call that fills only part of a buffer also reads it, so an earlier failure carries over.
    whole = is_new or (out._view is None and buffer.spec.nbytes >= 0)
    return start(call, t, () if whole else (buffer,), (buffer,), overlap=overlap)


def start(
    call: Call,
    t: Tensor | None,
    reads: tuple[Buffer, ...] = (),
    writes: tuple[Buffer, ...] = (),
    *,
    overlap: bool = True,
) -> Node:
    engine, where = lifecycle.engine, capture_callsite()
    if engine.connection is None:
        connecting.connect()
    if "torch" in sys.modules and (not where or "torch" in where[0].co_filename):
        where = _outside_torch() or where
    if t is not None:
        call.source, call.device, reads = t._view or t._buffer, t.device, (t._buffer, *reads)
    inputs: tuple[Node, ...] = ()
    if not overlap and not (queue := queue_for(call.device)).pooled:
        call.stream_marker = prepare(
            COLLECTIVE, call.name, _mark_stream, (call,), (), (), queue, where
        )
        issue(call.stream_marker)
        inputs = (call.stream_marker,)
    begin = partial(engine.begin, call)
    new = prepare(COLLECTIVE, call.alias, begin, (), reads, writes, engine.queue, where, inputs)
    call.instruction = new
    enqueue = partial(engine.issue_order.add, call)
    if _is_small(call, t) and new.parent is None and engine.is_idle():
        issue_and_poll_here(new, enqueue)
    else:
        issue(new, enqueue)
    return new


def refuse(call: Call, error: Exception) -> None:
    """Fail `call` on the other ranks, whose tensors may have passed the check that this failed."""
    if call.group.size > 1:
        call.rejection = f"{type(error).__name__}: {error}"
        start(call, None)


def _outside_torch() -> Callsite:
    """The user's frames, for a call that torch makes on their behalf."""
    frame = users_frame(inspect.currentframe())
    if frame is None and state.stack_depth:  # on a GPU, backward runs on a thread of autograd's
        frame = users_frame(frames_of_threads().get(threading.main_thread().ident or 0))
    where: Callsite = []
    while frame is not None and len(where) < 2 * state.stack_depth:
        where += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return where


def _is_small(call: Call, t: Tensor | None) -> bool:
    """Whether its input fits in its header. Such a call is usually awaited at once."""
    if (
        call.device is not CPU
        or call.route.traffic == POINT_TO_POINT
        or call.stream_marker is not None
    ):
        return False
    return t is None or 0 <= t._spec.nbytes <= cpu.INLINE_BYTES


def _mark_stream(call: Call) -> Any:
    """Runs when the current stream reaches the call. On a GPU it returns that CUDA stream."""
    if call.device is CPU:
        return None
    from aioflow.devices.cuda import nccl

    return nccl.running_stream()


def _channel(caller: str, between: str, key: Key | None) -> tuple[str, str | None]:
    """The channel for `key` between some ranks, and the key as text."""
    label = None if key is None else _label(caller, key)
    if label is not None and len(label) > _MAX_LABEL:
        label = f"{label[:_MAX_LABEL]}... ({groups.digest(label)})"
    return f"{between}/{label or ''}", label


def _label(caller: str, key: Any) -> str:
    """The same text on every rank for equal keys, whichever subclass each has."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, tuple):
        return f"({', '.join(_label(caller, part) for part in key)})"
    if hasattr(key, "__index__") and not isinstance(key, Tensor):
        return str(int(key))
    raise TypeError(
        f"{caller}: a key is a string, an integer or a tuple of them, not {type_name(key)}"
    )
