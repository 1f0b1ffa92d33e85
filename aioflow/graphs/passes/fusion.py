"""Groups elementwise ops, and the reductions among and after them, into fused regions.

A node's stage counts the unfusable edges on the way to it. Nodes that are joined by fusable edges
within one stage form a region, so no path can leave a region and come back.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Sequence

from aioflow.devices import Device
from aioflow.graphs.ir import Kind, Node, dependencies
from aioflow.graphs.passes.backend import Backend


@dataclasses.dataclass(slots=True, eq=False)
class Region:
    """Nodes that run as one; often a single node that fuses with nothing."""

    nodes: list[Node]
    predecessors: set[Region] = dataclasses.field(default_factory=set)

    @property
    def device(self) -> Device:
        return self.nodes[0].device

    @property
    def calls_out(self) -> bool:
        return self.nodes[0].kind is Kind.CALL_OUT


def fuse(nodes: Sequence[Node], backend_of: Callable[[Device], Backend]) -> list[Region]:
    """The regions in an order to run them, as near to program order as can be."""
    edges = [
        {
            earlier: aligned and backend_of(node.device).can_fuse(nodes[earlier], node)
            for earlier, aligned in predecessors.items()
        }
        for node, predecessors in zip(nodes, dependencies(nodes), strict=True)
    ]
    call_outs = [index for index, node in enumerate(nodes) if node.kind is Kind.CALL_OUT]
    in_turn = dict(zip(call_outs[1:], call_outs, strict=False))
    stages = _stages(edges, in_turn)
    leaders = list(range(len(nodes)))  # of each group, its last node

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for index, predecessors in enumerate(edges):
        for earlier, fusable in predecessors.items():
            if fusable and stages[earlier] == stages[index]:
                leaders[leader(earlier)] = index
    groups: dict[int, list[Node]] = {}
    waits: dict[int, set[int]] = {}
    for index, node in enumerate(nodes):
        own = leader(index)
        groups.setdefault(own, []).append(node)
        waits.setdefault(own, set()).update({leader(each) for each in edges[index]} - {own})
    for later, earlier in in_turn.items():
        waits[later].add(earlier)
    regions = [
        Region(part)
        for own in _ordered(waits)
        for part in backend_of(nodes[own].device).split(groups[own])
    ]
    region_of = {node: region for region in regions for node in region.nodes}
    for node, predecessors in zip(nodes, edges, strict=True):
        region = region_of[node]
        region.predecessors |= {region_of[nodes[each]] for each in predecessors} - {region}
    return regions


def _stages(edges: list[dict[int, bool]], in_turn: dict[int, int]) -> list[int]:
    stages: list[int] = []
    after: list[dict[int, bool]] = [{} for _ in edges]
    for index, predecessors in enumerate(edges):
        if index in in_turn:
            predecessors = predecessors | {in_turn[index]: False}
        stages.append(
            max([0, *[stages[each] + (not can_fuse) for each, can_fuse in predecessors.items()]])
        )
        for each, can_fuse in predecessors.items():
            after[each][index] = can_fuse
    # A node that could run early waits, if it can then join one that uses it.
    for index in reversed(range(len(edges))):
        if later := after[index].items():
            latest = min(stages[each] - (not can_fuse) for each, can_fuse in later)
            if any(can_fuse and stages[each] == latest for each, can_fuse in later):
                stages[index] = latest
    return stages


def _ordered(waits: dict[int, set[int]]) -> list[int]:
    followers: dict[int, list[int]] = {each: [] for each in waits}
    for later, earlier_ones in waits.items():
        for earlier in earlier_ones:
            followers[earlier].append(later)
    ready = sorted(each for each, earlier_ones in waits.items() if not earlier_ones)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for later in followers[order[-1]]:
            waits[later].remove(order[-1])
            if not waits[later]:
                heapq.heappush(ready, later)
    return order
