"""What differs between devices when a graph is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Protocol

from aioflow.devices import CPU, Device
from aioflow.graphs.nodes import Node, Operand, Slot


class Call(NamedTuple):
    """`function` gets the arrays of `arguments`."""

    function: Callable[..., object]
    arguments: Sequence[Operand]


class Backend(Protocol):
    def fuses(self, earlier: Node, later: Node) -> bool:
        """Whether two elementwise ops or reductions that meet on the same elements may be one."""

    def microseconds(self, nodes: Sequence[Node]) -> float:
        """Roughly how long a region keeps its stream while the device could do other work."""

    def fused(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        """A region as one call that stores none of `inner`; None to run its nodes one by one."""

    def single(self, node: Node) -> Call:
        """A node that fills its targets."""


def of(device: Device) -> Backend:
    from aioflow.graphs import cpu, gpu

    backend: Any = cpu if device is CPU else gpu
    return backend  # type: ignore[no-any-return]
