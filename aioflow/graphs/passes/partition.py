"""Splits regions into tasks, each one instruction, so that independent heavy branches overlap.

Taking as each region's parent the predecessor that would finish last gives a tree. At each fork
the costliest child continues its parent's branch. Another starts a new branch if its subtree costs
enough to be worth a second stream.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from aioflow.devices import Device
from aioflow.graphs.ir import Kind, Node
from aioflow.graphs.passes.backend import Backend
from aioflow.graphs.passes.fusion import Region

_MIN_BRANCH_MICROSECONDS = 300.0


@dataclasses.dataclass(slots=True, eq=False)
class Task:
    branch: int
    regions: list[Region]
    predecessors: set[Task]

    @property
    def device(self) -> Device:
        return self.regions[0].device

    @property
    def calls_out(self) -> bool:
        return self.regions[0].calls_out

    @property
    def nodes(self) -> list[Node]:
        return [node for region in self.regions for node in region.nodes]


def partition(regions: Sequence[Region], backend_of: Callable[[Device], Backend]) -> list[Task]:
    """The tasks, in an order to issue them."""
    branches = _assign_branches({each: _cost(each, backend_of(each.device)) for each in regions})
    # Regions that wait for different call-outs (a bit each) get different tasks, so that work which
    # does not need a collective can overlap it.
    call_outs_before: dict[Region, int] = {}
    groups: dict[Region, Hashable] = {}
    for index, region in enumerate(regions):
        call_outs_before[region] = region.calls_out << index
        for earlier in region.predecessors:
            call_outs_before[region] |= call_outs_before[earlier]
        own = branches[region], region.device, call_outs_before[region]
        groups[region] = region if region.calls_out else own
    needed_elsewhere = {
        earlier
        for each in regions
        for earlier in each.predecessors
        if groups[earlier] != groups[each]
    }
    tasks: list[Task] = []
    task_of: dict[Region, Task] = {}
    open_tasks: dict[Hashable, Task] = {}
    for region in regions:
        group = groups[region]
        task = open_tasks.pop(group, None)
        predecessors = {task_of[earlier] for earlier in region.predecessors}
        foreign = {task_of[each] for each in region.predecessors if groups[each] != group}
        if task is None or not foreign <= task.predecessors:
            task = Task(branches[region], [], set())
            tasks.append(task)
        task.regions.append(region)
        task.predecessors |= predecessors - {task}
        task_of[region] = task
        if region not in needed_elsewhere:  # or else its task ends here, to release the waiter
            open_tasks[group] = task
    return tasks


def _assign_branches(costs: dict[Region, float]) -> dict[Region, int]:
    regions, totals = list(costs), dict(costs)  # a total is the cost of a whole subtree
    finish_times: dict[Region, tuple[float, int]] = {}
    parents: dict[Region, Region | None] = {}
    for index, region in enumerate(regions):
        parent = max(region.predecessors, key=finish_times.__getitem__, default=None)
        start = 0 if parent is None else finish_times[parent][0]
        parents[region], finish_times[region] = parent, (start + costs[region], index)
    heaviest: dict[Region | None, Region] = {}  # of each region's children
    for region in reversed(regions):
        parent = parents[region]
        if parent is not None:
            totals[parent] += totals[region]
        if parent not in heaviest or totals[region] >= totals[heaviest[parent]]:
            heaviest[parent] = region
    branches: dict[Region | None, int] = {}
    count = 0
    for region in regions:
        parent = parents[region]
        if heaviest[parent] is not region and totals[region] >= _MIN_BRANCH_MICROSECONDS:
            count += 1
            branches[region] = count
        elif parent in branches:
            branches[region] = branches[parent]
        elif parent is None and heaviest[None] is region:
            branches[region] = 0
    # The rest are cheap subtrees with no predecessor. Each joins the first branch that uses it.
    branch_of_user: dict[Region, int] = {}
    for region in reversed(regions):
        branch = branches.setdefault(region, branch_of_user.get(region, 0))
        branch_of_user.update(dict.fromkeys(region.predecessors, branch))
    return {region: branches[region] for region in regions}


def _cost(region: Region, backend: Backend) -> float:
    if region.nodes[0].kind is Kind.CUSTOM:
        return _MIN_BRANCH_MICROSECONDS  # its cost is unknown, so assume that it is high
    return 0 if region.calls_out else backend.estimate_microseconds(region.nodes)
