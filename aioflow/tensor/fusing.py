"""Runs a queued chain of large elementwise CPU ops block by block, so its steps meet in the cache.

The op that starts the chain computes the last one's result. The others keep their place in the
order and then find nothing left to do, so neither dependencies nor cancellation know of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import Context
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.cpu.pieces import axis_to_cut, cut
from aioflow.devices.interface import Array
from aioflow.runtime import edges, teamwork
from aioflow.runtime.context import this_thread
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.ledger import ledger, locked
from aioflow.runtime.states import KERNEL, WAITING
from aioflow.tensor.ops import Op
from aioflow.tensor.storage import Buffer, Scalar, Source

FUSED_ELEMENTS = 1 << 19  # smaller operands stay in the cache anyway
_BLOCK_BYTES = 256 << 10
_PIECES_PER_CORE = 4
_LONGEST_CHAIN = 16
_SLOW_BLOCK = 0.004  # about what it takes to win the GIL from a busy thread


class Step(NamedTuple):
    instruction: Instruction[Any]
    context: Context
    op: Op
    result: Buffer
    sources: Sequence[Source]
    params: dict[str, Any]


def run_chain(kernel: object, *arguments: Any) -> bool:
    """Given the running op's `kernel` and its arguments; False if it has to run by itself."""
    running = this_thread.worker and this_thread.worker.current
    if not running or running._successors is None:
        return False
    steps = locked(lambda: _chain(kernel, Step(running, running._context, *arguments)))
    if len(steps) < 2:
        return False
    last = steps[-1].result
    assert last.spec.shape is not None and last.spec.dtype is not None
    try:
        out = CPU._empty(last.spec.shape, last.spec.dtype)
        _evaluate(steps, out)
    except Exception:
        return False  # no input has changed, so the op at fault can meet it again on its own
    last.fill(out)
    for step in steps[1:]:
        step.instruction._function, step.instruction._args = tuple, ()
    return True


def _chain(kernel: object, first: Step) -> list[Step]:
    """`first` and the ops that wait for nothing but the one before, whose result only they read."""
    steps = [first]
    while len(steps) < _LONGEST_CHAIN:
        step = steps[-1]
        between = step.result
        if between.shared or between.weight is None or not between.weight.orphaned:
            break
        if between.writer is not step.instruction or len(between.readers or ()) != 1:
            break
        reader = next(iter(between.readers or set()))
        if (
            reader._kind != KERNEL
            or reader._function is not kernel
            or reader._state != WAITING
            or reader._lane is not first.instruction._lane
            or len(edges.predecessors(reader)) != 1
            or any(record.failure for record in reader._reads)
        ):
            break
        following = Step(reader, reader._context, *reader._args)
        uses = sum(source is between for source in following.sources)
        if (
            not following.op.elementwise
            or following.result.spec.shape != between.spec.shape
            or uses != sum(record is between for record in reader._reads)  # not through a view
        ):
            break
        steps.append(following)
    return steps


def _evaluate(steps: list[Step], out: Array) -> None:
    previous = [None, *[step.result for step in steps]]
    operands = [
        [None if source is before else _spread(source, out) for source in step.sources]
        for step, before in zip(steps, previous, strict=False)
    ]
    blocks = -(-out.nbytes // _BLOCK_BYTES)
    axis = axis_to_cut(out.shape, blocks, range(out.ndim))
    pieces = cut(axis, out.shape[axis], _PIECES_PER_CORE * ledger.options.cores)

    def piece(index: int) -> None:
        *outer, span = pieces[index]
        contexts = [step.context.copy() for step in steps]  # each op has its own `np.errstate`
        start, length = span.start, max(out.shape[axis] // blocks, 1)
        while start < span.stop:
            began, part = monotonic(), (*outer, slice(start, min(start + length, span.stop)))
            carried = target = out[part]
            for step, context, arrays in zip(steps, contexts, operands, strict=True):
                inputs = [
                    carried if x is None else x[part] if isinstance(x, np.ndarray) else x
                    for x in arrays
                ]
                dtype = step.result.spec.dtype
                carried = target if dtype == out.dtype else np.empty(target.shape, dtype)
                context.run(step.op.compute, CPU, carried, *inputs, **step.params)
            start += length
            if monotonic() - began > _SLOW_BLOCK:  # every call must win the GIL back: make fewer
                length *= 8

    teamwork.run_pieces(piece, len(pieces))


def _spread(source: Source, out: Array) -> Any:
    return source.array if type(source) is Scalar else np.broadcast_to(source.array, out.shape)
