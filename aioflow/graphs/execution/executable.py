"""Compiles a recording into tasks, and starts those tasks for each call."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from aioflow._platform import uninterrupted
from aioflow.graphs.backends import new_backend
from aioflow.graphs.execution import views
from aioflow.graphs.execution.persistent import PersistentWrites, fail_results
from aioflow.graphs.execution.replay import CompiledTask, TaskRun
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.ir import Node, Slot, slots_of
from aioflow.graphs.passes import fusion, partition, simplify
from aioflow.graphs.trace.recorder import Recording
from aioflow.runtime import issue, prepare, run_in_caller
from aioflow.tensor import Buffer, Source, Spec, Tensor, tensor_on


class Executable:
    """A call is a list of tensors, one for each of `shared_slots`: those that outlive a task.

    The caller passes the start of that list, laid out as `boundary` says: the arguments, the
    captured tensors, and a place for each result. The slots that pass between tasks follow.
    """

    def __init__(
        self, name: str, recording: Recording, boundary: dict[Slot, int], resources: Resources
    ) -> None:
        self._name = name
        nodes = recording.build_nodes()
        self.traced_ops = len(nodes)
        nodes = simplify.eliminate_dead_code(nodes, recording.results)
        self.dead_ops = self.traced_ops - len(nodes)
        nodes, results = simplify.eliminate_common_subexpressions(nodes, recording.results)
        self.repeated_ops = self.traced_ops - self.dead_ops - len(nodes)
        self.results = results
        backend_of = functools.cache(new_backend)
        self.tasks = partition.partition(fusion.fuse(nodes, backend_of), backend_of)

        merged = {old.slot: new.slot for old, new in zip(recording.results, results, strict=True)}
        uses = Counter(slot for task in self.tasks for slot in slots_of(task.nodes))
        shared = dict.fromkeys([merged.get(slot, slot) for slot in boundary])
        shared |= {slot: None for slot, count in uses.items() if count > 1}
        shared |= slots_of(task.nodes[0] for task in self.tasks if task.calls_out)
        self.shared_slots = list(shared)
        self._index_of = {slot: at for at, slot in enumerate(shared)}
        self._result_indices = list({self._index_of[ref.slot] for ref in results})
        self._updated_indices = [self._index_of[slot] for slot in recording.updated]
        self._between_tasks: list[Any] = [None] * (len(shared) - len(boundary))

        self.compiled_tasks = {
            task: CompiledTask(task, shared.keys(), resources.workspaces, backend_of(task.device))
            for task in self.tasks
            if not task.calls_out
        }
        self._issuers = [
            None
            if task.calls_out
            else _TaskIssuer(name, task.branch, self.compiled_tasks[task], self._index_of)
            for task in self.tasks
        ]

    def start(
        self, tensors: list[Any], keys: list[Any], native: bool, resources: Resources
    ) -> None:
        """Issue each task, or run it now if it is brief. The results are put in `tensors`."""
        if self._between_tasks:
            tensors.extend(self._between_tasks)
        tracked = len(self._issuers) > 1 and self._updates_persistent(tensors)
        persistent = PersistentWrites() if tracked else None
        for at, issuer in enumerate(self._issuers):
            if issuer is None:
                self._call_out(self.tasks[at].regions[0].nodes[0], tensors)
            else:
                issuer.start(issuer.new_run(tensors, keys, native, persistent), resources)
        if persistent is not None:
            persistent.issue_check(self._name, self._result_buffers(tensors), resources)

    def run_serially(self, tensors: list[Any], keys: list[Any], native: bool) -> None:
        """Run each task in turn, within an instruction that has declared all that they use."""
        tensors.extend(self._between_tasks)
        persistent = PersistentWrites()
        for issuer in self._issuers:
            assert issuer is not None
            run = issuer.new_run(tensors, keys, native, persistent)
            if any(buffer.failure is not None for buffer in run.buffers):
                run.with_spoilt_inputs()
            else:
                run()
        fail_results(self._result_buffers(tensors), persistent.failed.values())

    def _updates_persistent(self, tensors: list[Any]) -> bool:
        return any(tensors[at]._buffer.failed_writes is not None for at in self._updated_indices)

    def _result_buffers(self, tensors: list[Any]) -> list[Buffer]:
        return [tensors[at]._buffer for at in self._result_indices]

    def _call_out(self, node: Node, tensors: list[Any]) -> None:
        index_of, count = self._index_of, node.num_results
        refs = [*node.refs, *node.targets[count:]]
        given = [views.tensor_for(ref, tensors[index_of[ref.slot]], True) for ref in refs]
        try:
            results = node.function(*given)
        except Exception as error:
            node.annotate(error)
            raise
        for ref, made in zip(node.targets[:count], results or (), strict=True):
            tensors[index_of[ref.slot]] = made if made._view is None else views.contiguous(made)


class _TaskIssuer:
    """Starts one task in each call."""

    def __init__(
        self, name: str, branch: int, task: CompiledTask, index_of: dict[Slot, int]
    ) -> None:
        slots = task.lowered.shared_slots
        self._name, self._branch, self._task = name, branch, task
        self._indices = [index_of[slot] for slot in slots]
        self._created: list[tuple[int, Spec]] = [
            (self._indices[at], slots[at].spec) for at in task.created
        ]

    def new_run(
        self, tensors: list[Any], keys: list[Any], native: bool, persistent: PersistentWrites | None
    ) -> TaskRun:
        for index, spec in self._created:
            if tensors[index] is None:
                tensors[index] = tensor_on(Buffer(spec, None))
        sources: list[Source] = []
        buffers: list[Buffer] = []
        for index in self._indices:
            tensor: Tensor = tensors[index]
            buffers.append(tensor._buffer)
            sources.append(tensor._view or tensor._buffer)
        for at in self._task.seen_by_custom_ops:
            buffers[at].shared = True
        return TaskRun(self._task, sources, buffers, keys, native, persistent)

    def start(self, run: TaskRun, resources: Resources) -> None:
        task = self._task
        compiles = run.native and task.native is None  # which takes a tenth of a second
        if compiles or not run_in_caller(task.cost, _run_if_ready, self, run, resources):
            self.issue(run, resources)

    def issue(self, run: TaskRun, resources: Resources) -> None:
        task = self._task
        reads = tuple([run.buffers[at] for at in task.read])
        writes = tuple([run.buffers[at] for at in task.written])
        queue = resources.queue(task.device, self._branch)
        node = prepare(task.kind, self._name, run, (), reads, writes, queue)
        issue(node)
        if run.persistent is not None and any(x.failed_writes is not None for x in writes):
            run.persistent.writers.append(node)


def _run_if_ready(issuer: _TaskIssuer, run: TaskRun, resources: Resources) -> bool:
    """Run a task on the caller's thread. False if it would have to wait for other work."""
    task = run.task
    for buffer in run.buffers:
        if not buffer.is_ready():
            return False
    if run.follows_failed_write():
        return False
    for at in task.written:
        if run.buffers[at].readers:
            return False
    lowered: Any = task.native if run.native else task.lowered
    if task.updates and lowered.interruptible:  # Ctrl-C must not leave half of the updates done
        uninterrupted(_attempt, issuer, run, resources)
    else:
        _attempt(issuer, run, resources)
    return True


def _attempt(issuer: _TaskIssuer, run: TaskRun, resources: Resources) -> None:
    try:
        run.attempt()
    except Exception:  # it got no workspace, and has changed nothing
        issuer.issue(run, resources)
    if run.error is not None:  # an instruction does the rest, and delivers the failure
        issuer.issue(run, resources)
