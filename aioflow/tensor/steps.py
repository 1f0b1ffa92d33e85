"""Ops with several results or in-place updates."""

from __future__ import annotations

from collections.abc import Sequence

from aioflow.devices import CPU, Device
from aioflow.tensor import dispatch
from aioflow.tensor.spec import Spec
from aioflow.tensor.storage import Buffer, Source, new_buffer
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import Compute, Tracer, tracer

__all__ = ["Compute", "Tracer", "issue_step", "tracer"]


def issue_step(
    name: str,
    compute: Compute,
    *,
    reads: Sequence[Tensor] = (),
    updates: Sequence[Tensor] = (),
    results: Sequence[Spec] = (),
    tiny: bool = False,
) -> list[Tensor]:
    """One instruction that changes `updates` in place and makes a tensor for each of `results`.

    A `tiny` one, of some tens of microseconds at most, may run in the caller if it is on the CPU.
    """
    for each in updates:
        if each._view is not None and not each._view.writable:
            raise ValueError(f"{name}: a read-only tensor cannot be updated")
    inputs = dispatch.Inputs(name, (*updates, *reads), results[0].device if results else None)
    if (trace := tracer.get()) is not None:
        return trace.step(name, compute, inputs, len(updates), results)
    made = [new_buffer(spec) for spec in results]
    tensors = [Tensor._on(buffer) for buffer in made]
    arguments = compute, inputs.device, made, inputs.sources, len(updates)
    written = made + inputs.buffers[: len(updates)]
    dispatch.launch(name, _run, arguments, inputs, written, tiny and inputs.device is CPU)
    return tensors


def _run(
    compute: Compute, device: Device, made: list[Buffer], sources: list[Source], updated: int
) -> None:
    for buffer in made:
        assert buffer.spec.shape is not None and buffer.spec.dtype is not None
        buffer.fill(device._empty(buffer.spec.shape, buffer.spec.dtype))
    arrays = [source.array for source in sources]
    compute(device, [buffer.array for buffer in made], arrays[:updated], arrays[updated:])
