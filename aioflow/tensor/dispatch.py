"""From a call on tensors to its result: at once if the op is tiny, otherwise as an instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.runtime import origin
from aioflow.runtime.context import entered_stream
from aioflow.runtime.instruction import build
from aioflow.runtime.issuing import issue
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import effects, flush, holding_lock, ledger, lock
from aioflow.runtime.states import KERNEL, TINY
from aioflow.tensor import importing, kernels
from aioflow.tensor.ops import TINY_ELEMENTS, Op, Operand
from aioflow.tensor.spec import Spec
from aioflow.tensor.storage import Buffer, Scalar, Source, new_buffer
from aioflow.tensor.table import OPS
from aioflow.tensor.tensor import NUMBERS, Tensor
from aioflow.tensor.tracing import tracer

_NO_PARAMS: dict[str, Any] = {}


class Inputs:
    """An op's operands, taken apart."""

    __slots__ = ("buffers", "device", "operands", "sources", "values")

    def __init__(self, name: str, values: Sequence[Any], device: Device | None = None) -> None:
        self.operands: list[Operand] = []
        self.sources: list[Source] = []
        self.buffers: list[Buffer] = []
        self.values: list[Any] = []  # tensors and scalars, for a graph to capture
        for value in values:
            kind = type(value)
            if kind in NUMBERS:
                self.operands.append(kind)
                self.sources.append(scalar := Scalar(value))
                self.values.append(scalar)
                continue
            if kind is not Tensor:
                value = importing.from_host(name, value, device or _first_device(values))
            spec = value._spec if value._spec.nbytes >= 0 else value._latest_spec()
            if device is None:
                device = spec.device
            elif spec.device is not device:
                raise ValueError(
                    f"{name}: operands are on {device} and {spec.device}; move one with to_device"
                )
            self.operands.append(spec)
            self.sources.append(value._view or value._buffer)
            self.buffers.append(value._buffer)
            self.values.append(value)
        self.device = device or devices.find(None)


def apply(
    op: Op, values: Sequence[Any], params: dict[str, Any] = _NO_PARAMS, device: Device | None = None
) -> Tensor:
    """A new tensor that is `op` of `values`: tensors, host arrays or Python numbers."""
    inputs = Inputs(op.name, values, device)
    spec, tiny = op.plan(inputs.device, inputs.operands, params)
    if (trace := tracer.get()) is not None:
        return trace.apply(op, inputs, params, spec)
    result = new_buffer(spec)
    tensor = Tensor._on(result)
    launch(op.name, kernels.produce, (op, result, inputs.sources, params), inputs, (result,), tiny)
    return tensor


def issue_small(name: str, ufunc: np.ufunc, spec: Spec, left: Any, right: Any) -> Tensor:
    """`apply` for an operator on whole small buffers or numbers whose result's spec is known."""
    if tracer.get() is not None:
        given = [x.array if type(x) is Scalar else Tensor._on(x) for x in (left, right)]
        return apply(OPS[name], given)
    result, tensor = new_buffer(spec), Tensor()
    tensor._buffer, tensor._spec = result, spec
    tensor._view = tensor._claim = None
    reads = (
        (left,) if type(right) is Scalar else (right,) if type(left) is Scalar else (left, right)
    )
    arguments = ufunc, result, left, right
    lane, where = lane_for(CPU), origin.capture(2)
    issue(build(TINY, name, kernels.produce_small, arguments, reads, (result,), lane, where))
    return tensor


def apply_in_place(op: Op, target: Tensor, value: Any) -> None:
    """`target = op(target, value)` for an elementwise op, in the memory that `target` has."""
    inputs = Inputs(op.name, (target, value))
    result = op.plan(inputs.device, inputs.operands, _NO_PARAMS).spec
    if result is not target._spec:
        check_result_fits(op.name, result, target._spec)
    if type(value) is int and result.dtype is not None and result.dtype.kind in "iu":
        result.dtype.type(value)  # refused now if it does not fit, it spoils nothing
    write_into(op.name, op.compute, target, inputs, whole=False)


def write_into(
    name: str, write: Callable[..., object], target: Tensor, inputs: Inputs, *, whole: bool
) -> None:
    """Have `write(device, target's array, *inputs)` run. With `whole` it sets every element."""
    buffer, view = target._buffer, target._view
    if view is not None and not view.writable:
        raise ValueError(f"{name}: the tensor is read-only (a broadcast, or a read-only array's)")
    if (trace := tracer.get()) is not None:
        trace.write(name, write, target, inputs, whole)
        return
    spec = target._spec
    # If its shape depended on data and its producer failed, there is nothing to overwrite.
    held = (
        buffer.spec.size if buffer.array is None or buffer.spec.nbytes >= 0 else buffer.array.size
    )
    known = buffer.spec.nbytes >= 0 or buffer.array is not None
    if not (whole and known and spec.size == held):
        inputs.buffers.append(buffer)
    tiny = inputs.device is CPU and all(
        0 <= each.size <= TINY_ELEMENTS for each in (spec, *inputs.operands) if type(each) is Spec
    )
    arguments = write, buffer, view or buffer, inputs.sources
    launch(name, kernels.update, arguments, inputs, (buffer,), tiny)


def check_result_fits(name: str, result: Spec, target: Spec) -> None:
    """Raise if what is known of an in-place op's result rules out storing it in `target`."""
    if result.shape is not None and target.shape is not None and result.shape != target.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} cannot go into {target.shape}")
    if result.dtype is None or target.dtype is None:
        return
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"{name}: a result of {result.dtype} cannot go into {target.dtype}")


def as_tensor(caller: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return importing.from_host(caller, value, devices.find(None))


def lane_for(device: Device) -> Lane:
    """The current stream if it is on `device`; otherwise the session chooses."""
    entered = entered_stream.get()
    if entered is not None:
        if (trace := tracer.get()) is not None:
            trace.refuse("share memory or issue work of this kind")
        if entered.stream.device is device:
            return entered.stream._open_lane()
    return device._lane


def launch(
    name: str,
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    inputs: Inputs,
    written: Sequence[Buffer],
    tiny: bool,
) -> None:
    """Have `kernel(*arguments)` run: here if it is tiny and all is ready, or else on a stream."""
    if tiny and entered_stream.get() is None and not ledger.closed and not holding_lock():
        try:
            if _ran_here(kernel, arguments, inputs.buffers, written):
                return
        except Exception as error:  # it must arrive as any other failure does
            kernel, arguments = _raise, (error.with_traceback(None),)
        finally:
            if effects:
                flush()
    lane = lane_for(inputs.device)
    where = origin.capture_outside(2)
    kind = TINY if tiny else KERNEL
    issue(build(kind, name, kernel, arguments, inputs.buffers, written, lane, where))


def _ran_here(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    read: list[Buffer],
    written: Sequence[Buffer],
) -> bool:
    with lock:  # so that no other thread's op comes between the check and the end
        if ledger.deferred or not _all_free(read, written):
            return False
        kernel(*arguments)
    return True


def _all_free(read: list[Buffer], written: Sequence[Buffer]) -> bool:
    """Kept out of the `with`: an interrupt at a loop's jump there would leave the lock held."""
    for buffer in written:
        if buffer.writer or buffer.readers or buffer.failure:
            return False
    for buffer in read:  # noqa: SIM110 (a generator costs 0.3 µs)
        if buffer.writer or buffer.failure:
            return False
    return True


def _raise(error: Exception) -> NoReturn:
    raise error


def _first_device(values: Sequence[Any]) -> Device:
    return devices.find(next((each.device for each in values if type(each) is Tensor), None))
