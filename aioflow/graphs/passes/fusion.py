"""Groups elementwise ops, and the reductions among and after them, into fused regions.

A node's stage is the largest number of unfusable edges on any path to it. Nodes that are joined by
fusable edges within one stage form a region, so no path can leave a region and come back to it.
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
    """The regions in an order to run them, as close to program order as possible."""
    edges = [
        {
            earlier: aligned and backend_of(node.device).can_fuse(nodes[earlier], node)
            for earlier, aligned in predecessors.items()
        }
        for node, predecessors in zip(nodes, dependencies(nodes), strict=True)
    ]
    # Call-outs keep their program order, which other ranks rely on.
    call_outs = [index for index, node in enumerate(nodes) if node.kind is Kind.CALL_OUT]
    previous_call_out = dict(zip(call_outs[1:], call_outs, strict=False))
    stages = _stages(edges, previous_call_out)
    parents = list(range(len(nodes)))  # union-find; a group's root is its last node

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, predecessors in enumerate(edges):
        for earlier, fusable in predecessors.items():
            if fusable and stages[earlier] == stages[index]:
                parents[find_root(earlier)] = index
    groups: dict[int, list[Node]] = {}
    waits_for: dict[int, set[int]] = {}
    for index, node in enumerate(nodes):
        root = find_root(index)
        groups.setdefault(root, []).append(node)
        waits_for.setdefault(root, set()).update(
            {find_root(each) for each in edges[index]} - {root}
        )
    for later, earlier in previous_call_out.items():
        waits_for[later].add(earlier)
    regions = [
        Region(part)
        for root in _topological_order(waits_for)
        for part in backend_of(nodes[root].device).split(groups[root])
    ]
    region_of = {node: region for region in regions for node in region.nodes}
    for node, predecessors in zip(nodes, edges, strict=True):
        region = region_of[node]
        region.predecessors |= {region_of[nodes[each]] for each in predecessors} - {region}
    return regions


def _stages(edges: list[dict[int, bool]], previous_call_out: dict[int, int]) -> list[int]:
    stages: list[int] = []
    successors: list[dict[int, bool]] = [{} for _ in edges]
    for index, predecessors in enumerate(edges):
        if index in previous_call_out:
            predecessors = predecessors | {previous_call_out[index]: False}
        stages.append(
            max([0, *[stages[each] + (not can_fuse) for each, can_fuse in predecessors.items()]])
        )
        for each, can_fuse in predecessors.items():
            successors[each][index] = can_fuse
    # Move a node to a later stage if it can then fuse with one that uses it.
    for index in reversed(range(len(edges))):
        if later := successors[index].items():
            latest = min(stages[each] - (not can_fuse) for each, can_fuse in later)
            if any(can_fuse and stages[each] == latest for each, can_fuse in later):
                stages[index] = latest
    return stages


def _topological_order(waits_for: dict[int, set[int]]) -> list[int]:
    followers: dict[int, list[int]] = {each: [] for each in waits_for}
    for later, earlier_ones in waits_for.items():
        for earlier in earlier_ones:
            followers[earlier].append(later)
    ready = sorted(each for each, earlier_ones in waits_for.items() if not earlier_ones)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for later in followers[order[-1]]:
            waits_for[later].remove(order[-1])
            if not waits_for[later]:
                heapq.heappush(ready, later)
    return order
