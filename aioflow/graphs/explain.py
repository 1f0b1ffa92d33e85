"""The text of `graph.explain()`."""

from __future__ import annotations

import math
import os
from collections import Counter

from aioflow.devices import CPU
from aioflow.graphs.backends import native
from aioflow.graphs.execution.program import Program
from aioflow.graphs.execution.resources import GPU_STREAMS
from aioflow.graphs.ir import Slot
from aioflow.graphs.passes.fusion import Region
from aioflow.graphs.passes.partition import Task
from aioflow.runtime import get_options, locate
from aioflow.tensor import Spec


def describe(program: Program) -> str:
    if program.runs_eagerly:
        return f"graph {program.name} runs as eager ops, since it changes a container argument"
    executable = program.executable()
    tasks, compiled = executable.tasks, executable.compiled_tasks
    lowered = {task: each.current for task, each in compiled.items()}
    regions = [region for each in lowered.values() for region in each.regions]
    streams = {_stream(task) for task in compiled}
    results = {ref.slot for ref in executable.results}
    passed = {slot for slot in executable.shared_slots if not slot.external} - results
    planned = max([0, *[each.nbytes for each in lowered.values()]])
    lines = [
        f"graph {program.name}({', '.join(_spec(slot.spec) for slot in program.arguments)})",
        f"  ops: {executable.traced_ops} traced, {executable.dead_ops} dead, "
        f"{executable.repeated_ops} repeated",
        f"  regions: {len(regions)}, streams: {len(streams)}",
        f"  bytes: {_bytes(results):,} returned, {_bytes(passed):,} between tasks, "
        f"{planned:,} reused by every call",
    ]
    if any(task.device is CPU for task in compiled):
        lines.append(f"  native code: {_native_state(program)}")
    numbers = {task: number for number, task in enumerate(tasks, 1)}
    for task, number in numbers.items():
        place = "the caller" if task.calls_out else _stream(task)
        earlier = ", ".join(map(str, sorted(numbers[each] for each in task.predecessors)))
        lines.append(f"  task {number} on {place}{f', after {earlier}' if earlier else ''}")
        lines += [f"    {_region(region)}" for region in lowered.get(task, task).regions]
    return "\n".join(lines)


def _native_state(program: Program) -> str:
    tasks, calls_left = program.executable().compiled_tasks.values(), program.countdown.calls_left
    compiler_failed = any(each.native is each.lowered for each in tasks)
    if compiler_failed or not native.is_enabled() or calls_left == math.inf:
        return "off"
    if any(each.native for each in tasks):
        return "in use"
    return f"NumPy for {calls_left} more calls, or until a warmup"


def _stream(task: Task) -> str:
    count = get_options().cores if task.device is CPU else GPU_STREAMS
    return f"{task.device} stream {task.branch % count}"


def _region(region: Region) -> str:
    counts = Counter(node.label for node in region.nodes)
    names = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
    last = region.nodes[-1]
    made = f" -> {_spec(last.targets[0].slot.spec)}" if last.targets else ""
    line = locate(last.callsite)
    fused = "fused " if len(region.nodes) > 1 else ""
    return f"{fused}{names}{made}{f'  ({os.path.basename(line)})' if line else ''}"


def _spec(spec: Spec) -> str:
    shape = "?" if spec.shape is None else ", ".join(map(str, spec.shape))
    return f"{'?' if spec.dtype is None else spec.dtype}[{shape}]"


def _bytes(slots: set[Slot]) -> int:
    return sum(max(slot.spec.nbytes, 0) for slot in slots)
