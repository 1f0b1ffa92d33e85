"""Graphs on a GPU."""

from __future__ import annotations

from collections.abc import Sequence, Set

from aioflow.graphs.backends import Call
from aioflow.graphs.nodes import Node, Slot


def fuses(earlier: Node, later: Node) -> bool:
    return False


def microseconds(nodes: Sequence[Node]) -> float:
    return 0.0


def fused(nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
    return None


def single(node: Node) -> Call:
    return Call(node.function, [*node.targets, *node.operands])
