"""What the backends that generate kernels have in common: which nodes make up each kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from aioflow.graphs.codegen.expressions import Value, in_order
from aioflow.graphs.codegen.formulas import NoFormula
from aioflow.graphs.codegen.loop_nest import Loops, Nest, Sweep, sweep_of
from aioflow.graphs.ir import Node, Slot, dependencies, products
from aioflow.tensor import UFUNCS

_MOST_NODES = 96  # compilers slow down on more
_MOST_ACCESSES = 200  # a CUDA kernel's parameters may take 4 KB
_OPEN_NESTS = 8


class Generator(ABC):
    """Used by one thread, for one compilation."""

    def __init__(self) -> None:
        self._sweeps: dict[Node, Sweep | None] = {}
        self._nests: dict[Node, Nest] = {}  # by first node

    @abstractmethod
    def computes(self, value: Value, sweep: Sweep) -> bool:
        """Whether it can write this value's op, given the arguments."""

    @abstractmethod
    def allows(self, sweep: Sweep, passes: int) -> bool:
        """Whether a nest of this form would run well."""

    @abstractmethod
    def multiplies(self, node: Node, count: int) -> bool:
        """Whether to generate this matrix product, of so many multiplications."""

    def sweep(self, node: Node) -> Sweep | None:
        """None for a node that no kernel of this backend can hold."""
        if node not in self._sweeps:
            self._sweeps[node] = self._checked_sweep(node)
        return self._sweeps[node]

    def fuses(self, earlier: Node, later: Node) -> bool:
        first, second = self.sweep(earlier), self.sweep(later)
        if first is None or second is None or products(later):
            return False
        made = earlier.targets[0].shape or ()
        return second.shape in (first.shape, made) or len(made) == len(second.shape)

    def split(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Each node joins the first nest that will have it, among those that it may run in."""
        if not all(map(self.sweep, nodes)):
            return [list(nodes)]
        nests: list[Nest] = []
        homes: list[int] = []
        for node, before in zip(nodes, dependencies(nodes), strict=True):
            own = self.sweep(node)
            assert own is not None
            at = max([0, len(nests) - _OPEN_NESTS, *[homes[each] for each in before]])
            while at < len(nests) and not self._joined(nests[at], node, own):
                at += 1
            if at == len(nests):
                nests.append(Nest(own.shape))
                nests[at].add(node, own, self.allows)
            homes.append(at)
        self._nests.update((nest.nodes[0], nest) for nest in nests)
        return [nest.nodes for nest in nests]

    def loops(self, nodes: Sequence[Node], inner: Set[Slot]) -> Loops | None:
        """For nodes that `split` has put together; None where a library's call does as well."""
        nest = self._nests.pop(nodes[0], None)
        if nest is None or (len(nodes) == 1 and nodes[0].op_name in UFUNCS):
            return None
        return Loops(nest, inner)

    def _joined(self, nest: Nest, node: Node, own: Sweep) -> bool:
        has_room = len(nest.nodes) < _MOST_NODES and len(nest.values) < _MOST_ACCESSES
        return has_room and nest.add(node, own, self.allows)

    def _checked_sweep(self, node: Node) -> Sweep | None:
        own, count = sweep_of(node), products(node)
        if own is None or (count and not self.multiplies(node, count)):
            return None
        nest = Nest(own.shape)
        try:
            if not nest.add(node, own, self.allows):
                return None
        except NoFormula:
            return None
        values = in_order(nest.values.values())
        return own if all(self.computes(each, own) for each in values) else None
