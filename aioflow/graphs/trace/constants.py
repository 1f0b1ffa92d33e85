"""Gives values to the placeholders that a function made at first use and kept, such as a mask.

Without that, the trace that follows `self.ready = True` would find tensors that have none.
"""

from __future__ import annotations

from contextvars import Context

import numpy as np

from aioflow.graphs.trace.ir_builder import Entry, IrBuilder
from aioflow.graphs.trace.recorder import Recording
from aioflow.tensor import Buffer, Tensor, apply


def compute_constants(recording: Recording, kept: set[Buffer], varying: set[Buffer]) -> None:
    """Compute each of `kept` that plain ops have made from nothing that is `varying`."""
    buffers = {slot: buffer for buffer, slot in recording.slots.items()}
    known = {buffer for slot, buffer in buffers.items() if slot.captured is not None} - varying
    makers: dict[Buffer, Entry] = {}
    for entry in recording.log:
        if entry.build is IrBuilder.apply and _operands(entry) <= known:
            made = buffers[entry.results[0]]
            if made not in varying and made.spec.nbytes >= 0:
                makers[made] = entry
                known.add(made)
    needed = set(kept)
    for buffer in reversed(makers):
        if buffer in needed:
            needed |= _operands(makers[buffer])
    context = Context()  # later calls need them, so this one's scope must not cancel them
    for buffer, entry in makers.items():
        if buffer in needed:
            context.run(_compute, buffer, entry)


def _operands(entry: Entry) -> set[Buffer]:
    return {each._buffer for each in entry.reads if type(each) is Tensor}


def _compute(buffer: Buffer, entry: Entry) -> None:
    plan, params = entry.details
    with np.errstate(**(entry.errstate or {})):
        value = apply(plan.op, tuple(entry.reads), params, entry.device)
    Tensor(buffer, None, buffer.spec, None)[...] = value  # which heals a failed tensor
