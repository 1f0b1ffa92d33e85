"""The GPU back end: a region is one generated kernel, and consecutive kernels are one CUDA graph.

NVRTC compiles a kernel at its first launch or at `warmup`, and CuPy keeps it on disk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from aioflow.devices.cuda.kernels import Kernel
from aioflow.graphs.backends import cuda_graphs
from aioflow.graphs.codegen import cuda
from aioflow.graphs.codegen.expressions import Expr
from aioflow.graphs.codegen.generator import CodegenBackend
from aioflow.graphs.codegen.loop_nest import IterationSpace, Schedule
from aioflow.graphs.ir import Kind, Node, Operand, Scratch, Slot, matmul_size
from aioflow.graphs.passes.backend import Call, Frame, Unit
from aioflow.tensor import UFUNCS, Scalar

if TYPE_CHECKING:
    from aioflow.graphs.passes.lowering import LoweredTask

# CuPy cannot capture cuBLAS, so a matrix product up to this size gets a generated kernel.
_GENERATED_PRODUCTS = 1 << 20
# Other ops that are known to do nothing but launch kernels and copy within the device.
_CAPTURABLE_OPS = frozenset([*UFUNCS, "concat", "stack"])
_CAPTURABLE_STEPS = frozenset(
    ["adamw_step", "ciou", "ciou_with_grad", "sgd_step", "target_offsets"]
)
_ELEMENTS_PER_MICROSECOND = 100_000


class Launch:
    def __init__(self, kernel: Kernel, blocks: int) -> None:
        self.kernel, self._blocks = kernel, blocks

    def __call__(self, *arguments: Any) -> None:
        self.kernel.launch(self._blocks, *arguments)


class GpuBackend(CodegenBackend):
    def supports(self, value: Expr, space: IterationSpace) -> bool:
        return cuda.supports(value)

    def allows(self, space: IterationSpace, passes: int) -> bool:
        return passes < 2 or not cuda.needs_many_blocks(space)

    def generates_matmul(self, node: Node, count: int) -> bool:
        return count <= _GENERATED_PRODUCTS

    def estimate_microseconds(self, nodes: Sequence[Node]) -> float:
        size = max([0, *[ref.size for node in nodes for ref in (*node.targets, *node.refs)]])
        return 2 + (size + (matmul_size(nodes[0]) or 0) / 100) / _ELEMENTS_PER_MICROSECOND

    def region_call(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        schedule = self.schedule(nodes, inner)
        return None if schedule is None else _launch(schedule)

    def node_call(self, node: Node) -> Call:
        return Call(node.function, [*node.targets, *node.operands])

    def can_batch(self, unit: Unit) -> bool:
        if unit.call is None or not all(map(cuda_graphs.can_have_fixed_address, unit.slots)):
            return False
        node = unit.nodes[0]
        listed = node.op_name in _CAPTURABLE_OPS if node.op else node.label in _CAPTURABLE_STEPS
        allocates = node.op is not None and node.op.original is not None  # float32 copies
        known = listed and not allocates and node.kind in (Kind.ELEMENTWISE, Kind.FILLS_TARGETS)
        return known or isinstance(unit.call.function, Launch)

    def batched_call(self, units: range, lowered: LoweredTask) -> Callable[[Frame], None] | None:
        return cuda_graphs.new_replayer(units, lowered)

    def precompile(self, lowered: LoweredTask) -> None:
        calls = [unit.call.function for unit in lowered.units if unit.call is not None]
        kernels = [each.kernel for each in calls if isinstance(each, Launch)]
        kernels += cuda_graphs.kernels_of(lowered)

        def compile_each() -> None:
            for each in kernels:
                each.compile()

        gpu: Any = lowered.device
        gpu._while_current(compile_each)


def _launch(schedule: Schedule) -> Call:
    source = cuda.KernelSource(schedule)
    numbers = schedule.space.outer, *[each.offset for each in schedule.shifted]
    arguments: list[Operand] = [*map(Scalar, numbers), *schedule.arguments]
    if source.shared:
        arguments.append(Scratch(source.groups, np.dtype(np.uint32)))
        arguments += [Scratch(source.partial_results, each.dtype) for each in source.shared]
    return Call(Launch(source.kernel, source.blocks), arguments)
