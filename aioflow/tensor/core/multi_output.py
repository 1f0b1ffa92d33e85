"""Ops with several results or in-place updates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aioflow.devices import Device
from aioflow.runtime import KERNEL, QUEUEING_COST, TINY, issue, prepare, run_in_caller
from aioflow.tensor.core import dispatch, kernels
from aioflow.tensor.core.op import NEVER_IN_CALLER
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.storage import Buffer, Source
from aioflow.tensor.core.tensor import Tensor, tensor_on
from aioflow.tensor.core.tracing import Compute, tracer


def issue_step(
    name: str,
    compute: Compute,
    *,
    reads: Sequence[Tensor] = (),
    updates: Sequence[Tensor] = (),
    results: Sequence[Spec] = (),
    cost: int = NEVER_IN_CALLER,
) -> list[Tensor]:
    """One instruction that changes `updates` in place and makes a tensor for each of `results`.

    With a `cost`, as in a plan, one that updates nothing may run in the caller.
    """
    for each in updates:
        if each._view is not None and not each._view.writable:
            raise ValueError(f"{name}: a read-only tensor cannot be updated")
    inputs = dispatch.Inputs(name, (*updates, *reads), results[0].device if results else None)
    if (trace := tracer.get()) is not None:
        return trace.step(name, compute, inputs.device, inputs.values, len(updates), results)
    values = tuple(inputs.values)
    made, touched = [Buffer(spec) for spec in results], dispatch.buffers_of(values)
    tensors = [tensor_on(buffer) for buffer in made]
    arguments = compute, inputs.device, made, dispatch.sources_of(values), len(updates)
    if updates or not run_in_caller(cost, _run_here, arguments, touched, None):
        kind, written = TINY if cost <= QUEUEING_COST else KERNEL, (*made, *touched[: len(updates)])
        queue = dispatch.queue_for(inputs.device)
        issue(prepare(kind, name, _run, arguments, touched, written, queue))
    return tensors


def _run_here(arguments: Any, read: Sequence[Buffer], _: None) -> bool:
    if not all(buffer.is_ready() for buffer in read):
        return False
    try:
        _run(*arguments)
    except Exception:
        return False  # the instruction meets it again, and delivers it as any other failure
    return True


def _run(
    compute: Compute, device: Device, made: list[Buffer], sources: Sequence[Source], updated: int
) -> None:
    outputs, arrays = [kernels.allocate(each.spec) for each in made], [x.array for x in sources]
    compute(device, outputs, arrays[:updated], arrays[updated:])
    for buffer, array in zip(made, outputs, strict=True):
        buffer.fill(array)
