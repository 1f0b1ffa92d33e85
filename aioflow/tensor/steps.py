"""Ops with several results or in-place updates, and what a graph that is being traced is told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

from aioflow.devices import Device
from aioflow.devices.interface import Array
from aioflow.runtime import origin
from aioflow.runtime.instruction import build
from aioflow.runtime.issuing import issue
from aioflow.runtime.states import KERNEL
from aioflow.tensor import dispatch
from aioflow.tensor.spec import Spec
from aioflow.tensor.storage import Buffer, Source, new_buffer
from aioflow.tensor.tensor import Tensor

# Gets the device, then lists of arrays: the results to fill, those to update, those to read.
Compute = Callable[[Device, list[Array], list[Array], list[Array]], object]


class Tracer(Protocol):
    def call_out(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        reads: Sequence[Tensor],
        updates: Sequence[Tensor],
        results: Sequence[Spec],
    ) -> list[Tensor]:
        """Record a call that issues work of its own, such as a collective.

        Every call of the graph makes `function(*reads, *updates)` on the caller, in program order,
        with tensors that may be pending. It returns one tensor for each of `results`.
        """


tracer: ContextVar[Tracer | None] = ContextVar("aioflow.tracer", default=None)


def issue_step(
    name: str,
    compute: Compute,
    *,
    reads: Sequence[Tensor] = (),
    updates: Sequence[Tensor] = (),
    results: Sequence[Spec] = (),
) -> list[Tensor]:
    """One instruction that changes `updates` in place and makes a tensor for each of `results`."""
    if any(each._view is not None and not each._view.writable for each in updates):
        raise ValueError(f"{name}: a read-only tensor cannot be updated")
    inputs = dispatch.Inputs(name, (*updates, *reads), results[0].device if results else None)
    made = [new_buffer(spec) for spec in results]
    tensors = [Tensor._on(buffer) for buffer in made]
    arguments = compute, inputs.device, made, inputs.sources, len(updates)
    written = made + inputs.buffers[: len(updates)]
    lane, where = dispatch.lane_for(inputs.device), origin.capture_outside(1)
    issue(build(KERNEL, name, _run, arguments, inputs.buffers, written, lane, where))
    return tensors


def _run(
    compute: Compute, device: Device, made: list[Buffer], sources: list[Source], updated: int
) -> None:
    for buffer in made:
        assert buffer.spec.shape is not None and buffer.spec.dtype is not None
        buffer.fill(device._empty(buffer.spec.shape, buffer.spec.dtype))
    arrays = [source.array for source in sources]
    compute(device, [buffer.array for buffer in made], arrays[:updated], arrays[updated:])
