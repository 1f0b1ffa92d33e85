"""What an op runs, in the caller or on a stream: find memory for the result, then compute it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.cpu.memory import POOLED_BYTES
from aioflow.devices.interface import Array
from aioflow.runtime import QUEUEING_COST, OutOfMemoryError, Weight, retry_allocation
from aioflow.tensor.core import fusion
from aioflow.tensor.core.op import Op, Operand, Plan
from aioflow.tensor.core.spec import Spec, spec_of
from aioflow.tensor.core.storage import Buffer, LateView, Scalar, Source, View

_asarray: Final[Any] = np.asarray
_empty: Final[Any] = np.empty
_POOLED_BYTES: Final[int] = POOLED_BYTES


def compute(plan: Plan, arrays: list[Any], params: dict[str, Any], direct: bool) -> Array:
    """The op's result, as a new C-contiguous array. `direct` allows the plan's own kernel."""
    if direct and plan.kernel is not None:
        made = plan.kernel(*arrays)
        return made if plan.spec.ndim else _asarray(made)  # NumPy gives a scalar
    return _compute_into(None, plan.op, plan.spec, arrays, params)


def write(plan: Plan, arrays: list[Any], params: dict[str, Any], direct: bool) -> None:
    """Do an `Update`, whose target is the last of `arrays`."""
    if direct and plan.kernel is not None:
        plan.kernel(*arrays)
    else:
        plan.op.compute(plan.spec.device, arrays[-1], *arrays[:-1], **params)


def produce(
    plan: Plan, result: Buffer, sources: tuple[Source, ...], params: dict[str, Any]
) -> None:
    """A queued op."""
    op, spec = plan.op, plan.spec
    if plan.cost <= QUEUEING_COST:
        arrays = [source.array for source in sources]
        result.fill(compute(plan, arrays, params, _are_row_major(sources)))
        return
    large = op.elementwise and spec.device is CPU and spec.size >= fusion.FUSED_ELEMENTS
    if large and fusion.run_expression(produce, plan, result, sources, params):
        return
    arrays = [source.array for source in sources]
    if not plan.exact:
        exact = op.plan(spec.device, _describe(sources, arrays, spec.device), params)
        op, spec = exact.op, exact.spec
    out = None
    if op.elementwise and result.weight is not None:
        out = _donated(sources, spec, result.weight)
    result.fill(_compute_into(out, op, spec, arrays, params))


def update(plan: Plan, buffer: Buffer, sources: tuple[Source, ...], params: dict[str, Any]) -> None:
    """A queued `Update` of something in `buffer`."""
    if buffer.array is None:  # its producer failed, and it is being overwritten whole
        buffer.fill(allocate(buffer.spec))
    write(plan, [source.array for source in sources], params, True)


def allocate(spec: Spec) -> Array:
    assert spec.shape is not None and spec.dtype is not None
    if spec.device is CPU and spec.nbytes < _POOLED_BYTES:
        return _empty(spec.shape, spec.dtype)
    return spec.device._empty(spec.shape, spec.dtype)


def own_result(op: Op, device: Device, arrays: Sequence[Any], params: dict[str, Any]) -> Array:
    """Run an op that allocates for itself."""
    try:
        return _own_result(op, device, arrays, params)
    except MemoryError as shortage:
        return _make_room(op, device, shortage, partial(_own_result, op, device, arrays, params))


def _own_result(op: Op, device: Device, arrays: Sequence[Any], params: dict[str, Any]) -> Array:
    return device._xp.asarray(op.compute(device, None, *arrays, **params), order="C")


def _compute_into(out: Array, op: Op, spec: Spec, arrays: list[Any], params: Any) -> Array:
    device = spec.device
    if not op.fills:
        return own_result(op, device, arrays, params)
    fresh = out is None
    if fresh:
        out = allocate(spec)
    try:
        op.compute(device, out, *arrays, **params)
    except MemoryError as shortage:
        again = partial(op.compute, device, out, *arrays, **params)
        _make_room(op, device, shortage, again if fresh else None)
    return out


def _are_row_major(sources: tuple[Source, ...]) -> bool:
    for source in sources:
        if isinstance(source, LateView) or (isinstance(source, View) and not source.row_major):
            return False
    return True


def _describe(sources: tuple[Source, ...], arrays: list[Any], device: Device) -> list[Operand]:
    return [
        type(x) if isinstance(source, Scalar) else spec_of(tuple(x.shape), x.dtype, device)
        for source, x in zip(sources, arrays, strict=True)
    ]


def _donated(sources: tuple[Source, ...], spec: Spec, heir: Weight) -> Array:
    """An input that nothing else can read again. Writing over it saves a pass through memory."""
    for source in sources:
        if isinstance(source, Buffer) and source.spec is spec and source.is_last_read():
            assert source.weight is not None
            heir.home = source.weight.home
            return source.array
    return None


def _make_room(op: Op, device: Device, shortage: Any, again: Callable[[], Array] | None) -> Array:
    """Repeat an op that lacked memory of its own, unless it has begun to overwrite its input."""
    if isinstance(shortage, OutOfMemoryError):  # that was the last try
        raise shortage
    message = f"out of memory on {device} in {op.name}: {shortage}; {device._usage()}"
    if again is None:
        error = OutOfMemoryError(message)
        error.__suppress_context__ = True
        raise error
    shortage.__traceback__ = None  # its frames hold what the first try allocated
    return retry_allocation(again, lambda: message)
