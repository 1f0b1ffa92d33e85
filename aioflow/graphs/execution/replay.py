"""Runs one task of a graph: in the caller if it is brief, or else as its instruction."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from aioflow.devices import CPU
from aioflow.devices.cpu import jit
from aioflow.graphs.backends import native as native_backend
from aioflow.graphs.execution import failures
from aioflow.graphs.execution.workspaces import Workspace, Workspaces
from aioflow.graphs.ir import Kind, Slot, slots_of
from aioflow.graphs.passes.backend import Backend
from aioflow.graphs.passes.lowering import LoweredTask
from aioflow.graphs.passes.partition import Task
from aioflow.runtime import HANDOVER_COST, KERNEL, TINY, USER, Failure
from aioflow.tensor import Buffer, Source, kernels


class CompiledTask:
    """Any number of its calls may overlap."""

    def __init__(
        self, task: Task, shared: Set[Slot], workspaces: Workspaces, backend: Backend
    ) -> None:
        nodes = task.nodes
        shared_slots = [slot for slot in slots_of(nodes) if slot in shared]
        self.device = task.device
        self.lowered = LoweredTask(task.regions, shared_slots, backend)
        self.native: LoweredTask | None = None  # to native code; set under the lock of `jit`
        self.workspaces = workspaces
        self._task, self._backend = task, backend
        made = {ref.slot for node in nodes for ref in node.targets[: node.num_results]}
        written = {ref.slot for node in nodes for ref in node.targets}
        lent = {ref.slot for node in nodes if node.kind is Kind.CUSTOM for ref in node.refs}
        self.created = [at for at, slot in enumerate(shared_slots) if slot in made]
        self.read = [at for at, slot in enumerate(shared_slots) if slot not in made]
        self.written = [at for at, slot in enumerate(shared_slots) if slot in written]
        self.seen_by_custom_ops = [at for at, slot in enumerate(shared_slots) if slot in lent]
        self.updates = len(self.written) > len(self.created)
        self.cost: int = min(sum([node.cost for node in nodes]), 2 * HANDOVER_COST)
        has_users_code = any(node.kind is Kind.CUSTOM for node in nodes)
        self.kind: int = USER if has_users_code else TINY if self.cost <= HANDOVER_COST else KERNEL

    @property
    def current(self) -> LoweredTask:
        return self.native if self.native and native_backend.is_enabled() else self.lowered

    def precompile(self) -> None:
        self._backend.precompile(self.lowered)
        if self.device is CPU and native_backend.is_enabled():
            self.native_code()

    def native_code(self) -> LoweredTask:
        return self.native or self._compile_once()

    def _compile_once(self) -> LoweredTask:
        with jit.lock:
            if self.native is None:
                self.native = native_backend.lower(self._task, self.lowered)
            return self.native


class TaskRun:
    """One call of a task, with a source and a buffer for each of its ports."""

    def __init__(
        self,
        task: CompiledTask,
        sources: list[Source],
        buffers: list[Buffer],
        keys: Any,
        native: bool,
    ) -> None:
        self.task = task
        self.sources = sources
        self.buffers = buffers
        self.keys = keys
        self.native = native and task.device is CPU
        self.error: Any = None
        self._lowered: Any = None
        self._home: object = None
        self._workspace: Workspace | None = None
        self._frame: list[Any] = []
        self._failed_call = 0

    def __call__(self) -> None:
        """As an instruction: do it all, or what a failure in the caller has left."""
        try:
            if self.error is None:
                self.attempt()
            if self.error is not None:
                error, self.error = self.error, None
                failed = self._lowered.covered[self._failed_call]
                units = self._lowered.units[failed.start : failed.stop]
                self._finish_apart(failed.stop, failures.mark_failed(error, units))
        finally:
            self._release()

    def attempt(self) -> None:
        """Make the calls. If one raises, stop there and keep its `error`."""
        frame = self._begin()
        calls: list[tuple[Any, Any]] = self._lowered.batched_calls
        at = 0
        try:
            for function, get_arguments in calls:
                function(*get_arguments(frame))
                at += 1
        except Exception as error:
            self.error, self._failed_call = error, at
            return
        self._fill()
        self._release()

    def with_spoilt_inputs(self) -> None:
        """The runtime calls this instead if something that it reads is spoilt."""
        task, buffers, running = self.task, self.buffers, failures.running()
        spoilt: dict[Slot, Failure] = {}
        passed: dict[Failure, Failure] = {}
        for at in task.read:
            buffer, slot = buffers[at], task.lowered.shared_slots[at]
            if (failure := buffer.failure) is None:
                continue
            if failure not in passed:
                passed[failure] = failure.passed_to(running)
            spoilt[slot] = passed[failure]
            if buffer.array is None:
                self.sources[at] = buffer
                if at in task.written and buffer.spec.nbytes == slot.spec.nbytes >= 0:
                    buffer.fill(kernels.allocate(buffer.spec))
        # Writing all of an argument that is part of a spoilt tensor does not heal that tensor.
        parts = [at for at in task.written if not isinstance(self.sources[at], Buffer)]
        unhealed = {at: buffers[at].failure for at in parts}
        try:
            self._begin()
            self._finish_apart(0, spoilt)
        finally:
            self._release()
        for at, earlier in unhealed.items():
            buffers[at].failure = buffers[at].failure or earlier

    def _begin(self) -> list[Any]:
        task = self.task
        device = task.device
        lowered: Any = task.native_code() if self.native else task.lowered
        self._lowered = lowered
        self._home = device.name if device is CPU else device._xp.cuda.get_current_stream().ptr
        workspace = self._workspace = task.workspaces.take(self._home, device, lowered.nbytes)
        frame = self._frame = workspace.frame_for(lowered)
        for at, source in enumerate(self.sources):
            frame[at] = source.array
        if self.keys:
            for place, position in lowered.random_keys:
                frame[place] = self.keys[position]
        return frame

    def _finish_apart(self, first: int, spoilt: dict[Slot, Failure]) -> None:
        written = {at: self.buffers[at] for at in self.task.written}
        failures.finish(self._lowered, first, self._frame, written, spoilt)
        self._fill()

    def _fill(self) -> None:
        for at in self.task.created:
            if self.buffers[at].failure is None:
                self.buffers[at].fill(self._frame[at])

    def _release(self) -> None:
        self._frame.clear()  # a failure's traceback holds it
        if self._workspace is not None:
            self.task.workspaces.give_back(self._home, self._workspace)
            self._workspace = None
