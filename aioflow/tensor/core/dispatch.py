"""The one route of every op: find its plan, then run it in the caller if that is cheap and its
operands are ready, or else queue it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NoReturn

from aioflow import devices
from aioflow.devices import Device
from aioflow.runtime import (
    KERNEL,
    QUEUEING_COST,
    TINY,
    Record,
    RunQueue,
    current_stream,
    entered_stream,
    issue,
    prepare,
    private_pool,
    queue_of,
    run_in_caller,
)
from aioflow.tensor.core import kernels
from aioflow.tensor.core.op import PLAN, Op, Operand, Plan, Update
from aioflow.tensor.core.storage import Buffer, Handle, Scalar, Source, View
from aioflow.tensor.core.tracing import tracer

Values = tuple[Any, ...]  # tensors, host arrays or Python numbers

NUMBERS: Final[frozenset[type]] = frozenset({bool, int, float, complex})
NO_PARAMS: Final[dict[str, Any]] = {}

_current_stream: Final[Any] = current_stream
_entered_stream: Final[Any] = entered_stream.get
_private_pool: Final[Any] = private_pool.get
_tracer: Final[Any] = tracer.get


class UpperLayers:
    """What the core asks of the modules built on it. `tensor/methods.py` fills these in."""

    def __init__(self) -> None:
        self.from_host: Any = None
        self.get_items: Any = None
        self.set_items: Any = None
        self.await_value: Any = None
        self.contains: Any = None


upper: Final = UpperLayers()


class Inputs:
    """An op's operands taken apart, with host data turned into tensors on their device."""

    def __init__(self, name: str, values: Sequence[Any], device: Device | None = None) -> None:
        self.values: list[Any] = []  # tensors and Python numbers
        self.operands: list[Operand] = []
        for value in values:
            if type(value) in NUMBERS:
                self.values.append(value)
                self.operands.append(type(value))
                continue
            if not isinstance(value, Handle):
                value = upper.from_host(name, value, device or first_device(values))
            spec = value._latest_spec()
            if device is not None and spec.device is not device:
                raise ValueError(
                    f"{name}: operands are on {device} and {spec.device}; move one with to_device"
                )
            device = spec.device
            self.values.append(value)
            self.operands.append(spec)
        self.device: Device = device or devices.find(None)


def make(op: Op, values: Values, params: dict[str, Any], device: Device | None) -> Buffer:
    """The buffer of `op` of `values`."""
    plan = _known_plan(op, values, params, device)
    if plan is None:
        inputs = Inputs(op.name, values, device)
        plan, values = op.plan(inputs.device, inputs.operands, params), tuple(inputs.values)
    made = run_in_caller(plan.cost, _make_here, plan, values, params)
    if isinstance(made, Buffer):
        return made
    if (trace := _tracer()) is not None:
        traced: Handle = trace.apply(plan, values, params)
        return traced._buffer
    result = Buffer(plan.spec, None)
    result.weigh()
    arguments: Any = plan, result, sources_of(values), params
    _queue(plan, kernels.produce, arguments, buffers_of(values), result, made)
    return result


def update(op: Update, values: Values, params: dict[str, Any]) -> None:
    """Have `op` change the last of `values`, a tensor, in the memory that it has."""
    target: Handle = values[-1]
    plan = _known_plan(op, values, params, None)
    if plan is None:
        inputs = Inputs(op.name, values, target._spec.device)
        plan, values = op.plan(inputs.device, inputs.operands, params), tuple(inputs.values)
    if target._view is not None and not target._view.writable:
        raise ValueError(
            f"{op.name}: the tensor is read-only (a broadcast, or a read-only array's)"
        )
    outcome = run_in_caller(plan.cost, _update_here, plan, values, params)
    if outcome is True or (op.whole and _same_elements(target, values[0])):
        return
    for value in values:
        if op.check_number is not None and not isinstance(value, Handle):
            op.check_number(plan.spec, value)
    if (trace := _tracer()) is not None:
        trace.write(plan, values, params)
        return
    buffer = target._buffer
    reads = buffers_of(values[:-1] if op.whole and _covers_buffer(target) else values)
    arguments: Any = plan, buffer, sources_of(values), params
    _queue(plan, kernels.update, arguments, reads, buffer, outcome)


def plan_of(op: Op, values: Values, params: dict[str, Any], caller: str) -> Plan:
    """What `make` would find, for `caller` to learn the result's spec."""
    plan = _known_plan(op, values, params, None)
    if plan is None:
        inputs = Inputs(caller, values)
        plan = op.plan(inputs.device, inputs.operands, params)
    return plan


def sources_of(values: Values) -> tuple[Source, ...]:
    found: list[Source] = []
    for value in values:
        found.append(value._view or value._buffer if isinstance(value, Handle) else Scalar(value))
    return tuple(found)


def buffers_of(values: Values) -> tuple[Record, ...]:
    return tuple([value._buffer for value in values if isinstance(value, Handle)])


def first_device(values: Sequence[Any]) -> Device:
    """That of the first tensor, or else the default one."""
    for value in values:
        if isinstance(value, Handle):
            return value._spec.device
    return devices.find(None)


def queue_for(device: Device) -> RunQueue:
    """The current stream's if that is on `device`; otherwise the session chooses."""
    entered = _entered_stream()
    if entered is not None:
        if (trace := _tracer()) is not None:
            trace.refuse("share memory or issue work of this kind")
        stream = entered[0] if entered[2] is None else _current_stream()
        if stream is not None and stream.device is device:
            return queue_of(stream)
    queue: RunQueue = device._queue
    private: RunQueue | None = _private_pool() if queue.pooled else None
    return queue if private is None else private


def _known_plan(
    op: Op, values: Values, params: dict[str, Any], device: Device | None
) -> Plan | None:
    """The plan, if `Op.plan` has made it and the values need no converting or checking."""
    branch = op.plans
    placed = False
    try:
        for value in values:
            if isinstance(value, Handle):
                branch, placed = branch[value._spec], True
            else:
                branch = branch[type(value)]
        if params is not NO_PARAMS:
            for value in params.values():
                branch = branch[value]
        if not placed:
            branch = branch[(device or devices.find(None)).name]
        plan: Plan = branch[PLAN]
    except KeyError:
        return None
    return plan if plan.exact and (device is None or device is plan.spec.device) else None


def _make_here(plan: Plan, values: Values, params: dict[str, Any]) -> object:
    """The result's buffer, the op's exception, or None if an operand is not ready."""
    arrays: list[Any] = []
    direct = True
    try:
        for value in values:
            if not isinstance(value, Handle):
                arrays.append(value)
                continue
            buffer, view = value._buffer, value._view
            if buffer.writer is not None or buffer.failure is not None or buffer.failed_writes:
                return None
            if view is None:
                arrays.append(buffer.array)
            else:
                arrays.append(view.array)
                direct = direct and isinstance(view, View) and view.row_major
        kernel = plan.kernel
        if direct and kernel is not None and plan.spec.ndim:  # as `compute` would, less a call
            made = kernel(arrays[0], arrays[1]) if len(arrays) == 2 else kernel(*arrays)
            return Buffer(plan.spec, made)
        return Buffer(plan.spec, kernels.compute(plan, arrays, params, direct))
    except Exception as error:
        return error


def _update_here(plan: Plan, values: Values, params: dict[str, Any]) -> object:
    """True, the op's exception, or None if an operand is not ready."""
    target: Handle = values[-1]
    if target._buffer.readers:
        return None
    arrays: list[Any] = []
    try:
        for value in values:
            if not isinstance(value, Handle):
                arrays.append(value)
                continue
            buffer, view = value._buffer, value._view
            if buffer.writer is not None or buffer.failure is not None or buffer.failed_writes:
                return None
            arrays.append(buffer.array if view is None else view.array)
        kernels.write(plan, arrays, params, True)
    except Exception as error:
        return error
    return True


def _queue(
    plan: Plan, kernel: Any, arguments: Any, reads: tuple[Record, ...], written: Buffer, error: Any
) -> None:
    if error is not None:  # it failed in the caller, which must arrive as any other failure does
        kernel, arguments = _raise, (error.with_traceback(None),)
    kind = TINY if plan.cost <= QUEUEING_COST else KERNEL
    queue = queue_for(plan.spec.device)
    issue(prepare(kind, plan.op.name, kernel, arguments, reads, (written,), queue))


def _same_elements(target: Handle, value: Any) -> bool:
    """Whether assigning `value` would change nothing, as in the last step of `x[key] += y`."""
    if not isinstance(value, Handle) or value._buffer is not target._buffer:
        return False
    ours, theirs = target._view, value._view
    return isinstance(ours, View) and isinstance(theirs, View) and ours.layout == theirs.layout


def _covers_buffer(target: Handle) -> bool:
    """If its shape depended on data and its producer failed, there is nothing to overwrite."""
    buffer = target._buffer
    if buffer.spec.nbytes >= 0:
        return target._spec.size == buffer.spec.size
    return buffer.array is not None and bool(target._spec.size == buffer.array.size)


def _raise(error: Any) -> NoReturn:
    raise error
