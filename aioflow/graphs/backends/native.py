"""The native back end, for the `native` extra: a region is one function compiled by LLVM.

What it cannot compile, or NumPy does faster, is left to the NumPy back end: float16, complex
numbers, casts of floats to integers, most transcendental functions, and large reductions to a few
values or down columns.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from aioflow.devices.cpu import jit
from aioflow.devices.cpu.elementwise import SPLIT_ELEMENTS
from aioflow.graphs.backends import cpu
from aioflow.graphs.codegen import llvm, llvm_builder
from aioflow.graphs.codegen.expressions import Expr
from aioflow.graphs.codegen.generator import CodegenBackend
from aioflow.graphs.codegen.loop_nest import IterationSpace
from aioflow.graphs.ir import Node, Slot
from aioflow.graphs.passes import fusion
from aioflow.graphs.passes.backend import Call
from aioflow.graphs.passes.lowering import LoweredTask
from aioflow.graphs.passes.partition import Task
from aioflow.runtime import get_options, parallel_for
from aioflow.tensor import Scalar

_FEW_ELEMENTS = 32
_FEWEST_ROWS = 4
_MAX_WORK_WITH_GIL = (
    1 << 19
)  # elements times ops: handing over the GIL would cost more than it frees
_PIECES_PER_CORE = 8
QUIET_MODES = frozenset({"ignore", "warn"})  # native code reports no floating-point error
_PRODUCTS_WITHOUT_BLAS = 1 << 12  # a call of BLAS takes as long as this many multiplications


def is_enabled() -> bool:
    return get_options().native and jit.is_installed()


def lower(task: Task, plain: LoweredTask) -> LoweredTask:
    """The task fused anew and compiled; `plain`, with a warning, if this process cannot do that."""
    backend = _NativeBackend(task)
    try:
        return LoweredTask(fusion.fuse(task.nodes, lambda _: backend), plain.shared_slots, backend)
    except jit.Unavailable as error:
        warnings.warn(
            f"graphs will use NumPy alone, since llvmlite failed: {error}. "
            "Set AIOFLOW_NATIVE=0 to choose that",
            RuntimeWarning,
            stacklevel=1,
        )
        return plain


class _NativeBackend(CodegenBackend, cpu.NumpyBackend):
    def __init__(self, task: Task) -> None:
        super().__init__()
        # A large region that cannot all be compiled is left whole to NumPy. Splitting it would
        # send its intermediate results through memory.
        self._left_to_numpy = {
            node
            for region in task.regions
            if len(region.nodes) > 1 and cpu.is_blockwise(region.nodes)
            if not all(map(self.space, region.nodes))
            for node in region.nodes
        }
        self._spaces |= dict.fromkeys(self._left_to_numpy)
        self._spaces |= {
            node: None
            for node in task.nodes
            if not QUIET_MODES.issuperset((node.errstate or {}).values())
        }

    def supports(self, value: Expr, space: IterationSpace) -> bool:
        few = math.prod(space.shape) <= _FEW_ELEMENTS
        return llvm_builder.supports(value) and (few or value.op not in llvm_builder.LIBRARY_CALLS)

    def allows(self, space: IterationSpace, passes: int) -> bool:
        """A large reduction must run along contiguous memory, and give every core some rows."""
        small = math.prod(space.shape) < SPLIT_ELEMENTS
        return small or not passes or (space.reduces_rows and space.outer >= _FEWEST_ROWS)

    def generates_matmul(self, node: Node, count: int) -> bool:
        """Only a small matrix times a vector, both contiguous floats: a sum along each row."""
        plain = all(ref.view is None and ref.dtype in (np.float32, np.float64) for ref in node.refs)
        return plain and len(node.refs[1].shape or ()) == 1 and count <= _PRODUCTS_WITHOUT_BLAS

    def can_fuse(self, earlier: Node, later: Node) -> bool:
        if earlier in self._left_to_numpy and later in self._left_to_numpy:
            return cpu.NumpyBackend.can_fuse(self, earlier, later)
        return super().can_fuse(earlier, later)

    def region_call(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        schedule = self.schedule(nodes, inner)
        if schedule is None:
            return super().region_call(nodes, inner)
        source, size = llvm.FunctionSource(schedule), math.prod(schedule.space.shape)
        shifts = [Scalar(each.offset) for each in schedule.shifted]
        brief = size * len(nodes) < _MAX_WORK_WITH_GIL and size < SPLIT_ELEMENTS // 4
        function = jit.function(source.text, 2 + len(shifts), len(schedule.slots), keeps_gil=brief)
        if size < SPLIT_ELEMENTS:
            return Call(function, [Scalar(0), Scalar(source.extent), *shifts, *schedule.arguments])
        pieces = 2 * size // SPLIT_ELEMENTS
        return Call(_Parallel(function, source, pieces), [*shifts, *schedule.arguments])


class _Parallel:
    """Calls a compiled function on pieces of its range, over all cores."""

    def __init__(
        self, function: Callable[..., None], source: llvm.FunctionSource, pieces: int
    ) -> None:
        self._function, self._pieces = function, pieces
        self._extent, self._step = source.extent, source.step

    def __call__(self, *arguments: Any) -> None:
        pieces = min(self._pieces, _PIECES_PER_CORE * get_options().cores)
        length = -(-self._extent // (pieces * self._step)) * self._step

        def piece(index: int) -> None:
            self._function(index * length, min((index + 1) * length, self._extent), *arguments)

        parallel_for(piece, -(-self._extent // length))
