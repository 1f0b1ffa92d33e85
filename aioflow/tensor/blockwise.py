"""Runs several elementwise CPU ops on one block after another, so results meet in the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.cpu.pieces import axis_to_cut, cut
from aioflow.devices.interface import Array, DType
from aioflow.runtime import teamwork
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.ledger import ledger
from aioflow.tensor.ops import Op
from aioflow.tensor.storage import Buffer, Scalar, Source
from aioflow.tensor.table import UFUNCS

_BLOCK_BYTES = 256 << 10
_PIECES_PER_CORE = 12
_SLOW_STEP = 0.002  # winning the GIL from a busy thread takes 5 ms


class Step(NamedTuple):
    instruction: Instruction[Any]
    context: Context
    op: Op
    result: Buffer
    sources: Sequence[Source]
    params: dict[str, Any]


class _Program:
    """The steps as calls on numbered slots. Threads take turns at the GIL between the calls, so
    all that can be is worked out beforehand."""

    def __init__(self, steps: Sequence[Step], out: Array) -> None:
        self.slots: list[Any] = []  # numbers stay as they are; the rest change with each block
        self.whole: dict[int, Array] = {}  # the arrays that each block is a part of
        self.scratch: dict[int, DType] = {}
        self.calls: list[tuple[Callable[..., object], Callable[[list[Any]], Any]]] = []
        places: dict[Source, int] = {}
        for step in steps:
            for source in step.sources:
                if source not in places:
                    places[source] = self._add_input(source, out)
            inputs, dtype = [places[source] for source in step.sources], step.result.spec.dtype
            assert dtype is not None
            # A result has one reader, which may write over it.
            spent = [
                slot for slot in inputs if slot in self.scratch and self.scratch[slot] == dtype
            ]
            result = places[step.result] = spent[0] if spent else self._add_slot(None)
            self.scratch[result] = dtype
            self.calls.append((_as_call(step), itemgetter(*inputs, result)))
        del self.scratch[result]
        self.whole[result] = out

    def _add_input(self, source: Source, out: Array) -> int:
        if type(source) is Scalar:
            return self._add_slot(source.array)
        slot = self._add_slot(None)
        self.whole[slot] = np.broadcast_to(source.array, out.shape)
        return slot

    def _add_slot(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1


def evaluate(steps: Sequence[Step], out: Array) -> None:
    """Fill `out` with the last step's result. No input is changed."""
    program = _Program(steps, out)
    blocks = -(-out.nbytes // _BLOCK_BYTES)
    axis = axis_to_cut(out.shape, blocks, range(out.ndim))
    pieces = cut(axis, out.shape[axis], min(blocks, _PIECES_PER_CORE * ledger.options.cores))
    shared_length = [max(out.shape[axis] // blocks, 1)]

    def piece(index: int) -> None:
        *outer, span = pieces[index]
        # Each op has its own `np.errstate`.
        calls = [
            (step.context.copy().run, *call)
            for step, call in zip(steps, program.calls, strict=True)
        ]
        slots, start, shape = list(program.slots), span.start, None
        while start < span.stop:
            began, stop = monotonic(), min(start + shared_length[0], span.stop)
            part = (*outer, slice(start, stop))
            for slot, array in program.whole.items():
                slots[slot] = block = array[part]
            if block.shape != shape:
                shape = block.shape
                for slot, dtype in program.scratch.items():
                    slots[slot] = CPU._empty(shape, dtype)
            for run, function, pick in calls:
                run(function, *pick(slots))
            start = stop
            # Every call must win the GIL back, so against a busy thread make fewer.
            if monotonic() - began > _SLOW_STEP * len(calls):
                shared_length[0] *= 4

    teamwork.run_pieces(piece, len(pieces))


def _as_call(step: Step) -> Callable[..., object]:
    """A function of the inputs followed by the result."""
    op, params = step.op, step.params
    if op.name in UFUNCS and op.name not in ("maximum", "minimum"):  # those want `out` by name
        return UFUNCS[op.name]
    return lambda *arrays: op.compute(CPU, arrays[-1], *arrays[:-1], **params)
