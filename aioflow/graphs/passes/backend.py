"""What differs between devices when a graph is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aioflow.graphs.ir import Node, Operand, Slot

if TYPE_CHECKING:
    from aioflow.graphs.passes.lowering import LoweredTask

Frame = list[Any]  # the registers of one call of a task; see `lowering`


class Call(NamedTuple):
    """`function` gets the arrays of `arguments`."""

    function: Callable[..., object]
    arguments: Sequence[Operand]


class Unit(NamedTuple):
    """A node or a fused region: what one call computes, and so what fails or is skipped as one."""

    nodes: Sequence[Node]
    call: Call | None  # None for a node that returns its result
    slots: Sequence[Slot]  # those that it needs in memory


class Backend(Protocol):
    def can_fuse(self, earlier: Node, later: Node) -> bool:
        """Whether a node may be in one region with an earlier one whose elements it uses."""

    def split(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Divide a group whose neighbours can fuse into regions, in an order to run them."""

    def estimate_microseconds(self, nodes: Sequence[Node]) -> float:
        """How long a region occupies its stream while the device has room for other work."""

    def region_call(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        """One call for a region, or None to run its nodes one by one.

        Nothing outside the region uses the `inner` slots, so the call need not store them.
        """

    def node_call(self, node: Node) -> Call:
        """The call for a single node that fills its targets."""

    def can_batch(self, unit: Unit) -> bool:
        """Whether a unit can be started by one call together with its neighbours."""

    def batched_call(self, units: range, lowered: LoweredTask) -> Callable[[Frame], None] | None:
        """That call, or None if it would save nothing. The units' results are allocated first."""

    def precompile(self, lowered: LoweredTask) -> None:
        """Compile now the kernels that would otherwise be compiled at their first launch."""
