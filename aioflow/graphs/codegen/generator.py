"""The base of the back ends that generate code. It decides which nodes make up each kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from aioflow.graphs.codegen.expressions import Expr, topological_order
from aioflow.graphs.codegen.formulas import Unsupported
from aioflow.graphs.codegen.loop_nest import IterationSpace, LoopNest, Schedule, iteration_space
from aioflow.graphs.ir import Node, Slot, dependencies, matmul_size
from aioflow.tensor import UFUNCS

_MOST_NODES = 96  # compilers slow down on more
_MOST_ACCESSES = 200  # a CUDA kernel's parameters may take 4 KB
_OPEN_NESTS = 8  # a node is tried in this many of the latest nests, which keeps `split` linear


class CodegenBackend(ABC):
    """Used by one thread, for one compilation."""

    def __init__(self) -> None:
        self._spaces: dict[Node, IterationSpace | None] = {}
        self._nests: dict[Node, LoopNest] = {}  # by first node

    @abstractmethod
    def supports(self, value: Expr, space: IterationSpace) -> bool:
        """Whether it can generate this expression's op, for the dtypes of its arguments."""

    @abstractmethod
    def allows(self, space: IterationSpace, passes: int) -> bool:
        """Whether a nest over this space, with so many passes over its reduced axes, is fast."""

    @abstractmethod
    def generates_matmul(self, node: Node, count: int) -> bool:
        """Whether to generate this matrix product, of so many multiplications."""

    def space(self, node: Node) -> IterationSpace | None:
        """None for a node that no kernel of this backend can hold."""
        if node not in self._spaces:
            self._spaces[node] = self._supported_space(node)
        return self._spaces[node]

    def can_fuse(self, earlier: Node, later: Node) -> bool:
        first, second = self.space(earlier), self.space(later)
        if first is None or second is None or matmul_size(later):
            return False
        made = earlier.targets[0].shape or ()
        return second.shape in (first.shape, made) or len(made) == len(second.shape)

    def split(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Each node joins the first nest that it fits, and that runs no earlier than its inputs."""
        if not all(map(self.space, nodes)):
            return [list(nodes)]
        nests: list[LoopNest] = []
        nest_indices: list[int] = []
        for node, before in zip(nodes, dependencies(nodes), strict=True):
            own = self.space(node)
            assert own is not None
            at = max([0, len(nests) - _OPEN_NESTS, *[nest_indices[each] for each in before]])
            while at < len(nests) and not self._try_add(nests[at], node, own):
                at += 1
            if at == len(nests):
                nests.append(LoopNest(own.shape))
                nests[at].add(node, own, self.allows)
            nest_indices.append(at)
        self._nests.update((nest.nodes[0], nest) for nest in nests)
        return [nest.nodes for nest in nests]

    def schedule(self, nodes: Sequence[Node], inner: Set[Slot]) -> Schedule | None:
        """For nodes that `split` has put together; None if a plain ufunc is as good."""
        nest = self._nests.pop(nodes[0], None)
        if nest is None or (len(nodes) == 1 and nodes[0].op_name in UFUNCS):
            return None
        return Schedule(nest, inner)

    def _try_add(self, nest: LoopNest, node: Node, own: IterationSpace) -> bool:
        has_room = len(nest.nodes) < _MOST_NODES and len(nest.values) < _MOST_ACCESSES
        return has_room and nest.add(node, own, self.allows)

    def _supported_space(self, node: Node) -> IterationSpace | None:
        own, count = iteration_space(node), matmul_size(node)
        if own is None or (count and not self.generates_matmul(node, count)):
            return None
        nest = LoopNest(own.shape)
        try:
            if not nest.add(node, own, self.allows):
                return None
        except Unsupported:
            return None
        values = topological_order(nest.values.values())
        return own if all(self.supports(each, own) for each in values) else None
