"""Cuts regions into tasks, each one instruction, so that independent heavy branches overlap.

Every region hangs from the predecessor that would end last. At each fork of that tree the heaviest
limb goes on, and another becomes a branch of its own if it is worth handing to a second stream.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from aioflow.devices import Device
from aioflow.graphs.ir import Kind, Node
from aioflow.graphs.passes.backend import Backend
from aioflow.graphs.passes.fusion import Region

_MIN_BRANCH_MICROSECONDS = 300.0  # microseconds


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
    branches = _branches({each: _cost(each, backend_of(each.device)) for each in regions})
    # Work is also kept apart by the call-outs that it waits for, so the rest can overlap those.
    awaited: dict[Region, int] = {}
    groups: dict[Region, Hashable] = {}
    for index, region in enumerate(regions):
        awaited[region] = region.calls_out << index
        for earlier in region.predecessors:
            awaited[region] |= awaited[earlier]
        own = branches[region], region.device, awaited[region]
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
        if region not in needed_elsewhere:
            open_tasks[group] = task
    return tasks


def _branches(costs: dict[Region, float]) -> dict[Region, int]:
    regions, weights = list(costs), dict(costs)
    ends: dict[Region, tuple[float, int]] = {}
    parents: dict[Region, Region | None] = {}
    for index, region in enumerate(regions):
        parent = parents[region] = max(region.predecessors, key=ends.__getitem__, default=None)
        ends[region] = weights[region] + (0 if parent is None else ends[parent][0]), index
    heirs: dict[Region | None, Region] = {}
    for region in reversed(regions):
        parent = parents[region]
        if parent is not None:
            weights[parent] += weights[region]
        if parent not in heirs or weights[region] >= weights[heirs[parent]]:
            heirs[parent] = region
    branches: dict[Region | None, int] = {}
    count = 0
    for region in regions:
        parent = parents[region]
        if heirs[parent] is not region and weights[region] >= _MIN_BRANCH_MICROSECONDS:
            count += 1
            branches[region] = count
        elif parent in branches:
            branches[region] = branches[parent]
        elif parent is None and heirs[None] is region:
            branches[region] = 0
    # What is left is light, and starts from nothing: it goes with the first that needs it.
    wanted: dict[Region, int] = {}
    for region in reversed(regions):
        branch = branches.setdefault(region, wanted.get(region, 0))
        wanted.update(dict.fromkeys(region.predecessors, branch))
    return {region: branches[region] for region in regions}


def _cost(region: Region, backend: Backend) -> float:
    if region.nodes[0].kind is Kind.CUSTOM:
        return _MIN_BRANCH_MICROSECONDS  # it could take any time
    return 0 if region.calls_out else backend.estimate_microseconds(region.nodes)
