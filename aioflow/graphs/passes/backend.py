"""What differs between devices when a graph is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aioflow.graphs.ir import Node, Operand, Slot

if TYPE_CHECKING:
    from aioflow.graphs.passes.lowering import LoweredTask

Frame = list[Any]


class Call(NamedTuple):
    """`function` gets the arrays of `arguments`."""

    function: Callable[..., object]
    arguments: Sequence[Operand]


class Unit(NamedTuple):
    """What fails or is skipped as one: a node, or a fused region."""

    nodes: Sequence[Node]
    call: Call | None  # None for a node that returns its result
    slots: Sequence[Slot]  # those that it needs in memory


class Backend(Protocol):
    def can_fuse(self, earlier: Node, later: Node) -> bool:
        """Whether two nodes that meet on the same elements may be in one region."""

    def split(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Nodes that fuse pair by pair, as regions in an order to run them."""

    def estimate_microseconds(self, nodes: Sequence[Node]) -> float:
        """Roughly how long a region keeps its stream while the device could do other work."""

    def region_call(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        """A region as one call that stores none of `inner`; None to run its nodes one by one."""

    def node_call(self, node: Node) -> Call:
        """A node that fills its targets."""

    def can_batch(self, unit: Unit) -> bool:
        """Whether it can be part of a stretch that is started with one call."""

    def batched_call(self, units: range, lowered: LoweredTask) -> Callable[[Frame], None] | None:
        """That call, if it is worth having. The stretch's results are allocated before it."""

    def precompile(self, lowered: LoweredTask) -> None:
        """Compile now the kernels that would otherwise be compiled at their first launch."""
