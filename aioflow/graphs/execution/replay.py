"""Runs one task of a graph: in the caller if it is brief, or else as its instruction."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from aioflow.devices import CPU
from aioflow.devices.cpu import jit
from aioflow.graphs.backends import native as native_backend
from aioflow.graphs.execution import failures
from aioflow.graphs.execution.persistent import PersistentWrites, fail_results
from aioflow.graphs.execution.workspaces import Workspace, Workspaces
from aioflow.graphs.ir import Kind, Slot, slots_of
from aioflow.graphs.passes.backend import Backend
from aioflow.graphs.passes.lowering import LoweredTask
from aioflow.graphs.passes.partition import Task
from aioflow.runtime import HANDOVER_COST, KERNEL, TINY, USER, Failure
from aioflow.tensor import Buffer, Source, kernels


class CompiledTask:
    """A task that is ready to run. Any number of calls may run it at once."""

    def __init__(
        self, task: Task, shared: Set[Slot], workspaces: Workspaces, backend: Backend
    ) -> None:
        nodes = task.nodes
        slots = [slot for slot in slots_of(nodes) if slot in shared]
        self.device = task.device
        self.lowered = LoweredTask(task.regions, slots, backend)
        self.native: LoweredTask | None = None  # the same in native code; set under `jit.lock`
        self.workspaces = workspaces
        self._task, self._backend = task, backend
        created = {ref.slot for node in nodes for ref in node.targets[: node.num_results]}
        written = {ref.slot for node in nodes for ref in node.targets}
        seen = {ref.slot for node in nodes if node.kind is Kind.CUSTOM for ref in node.refs}
        # These four are indices of `lowered.shared_slots`.
        self.created = [at for at, slot in enumerate(slots) if slot in created]
        self.read = [at for at, slot in enumerate(slots) if slot not in created]
        self.written = [at for at, slot in enumerate(slots) if slot in written]
        self.seen_by_custom_ops = [at for at, slot in enumerate(slots) if slot in seen]
        self.updates = len(self.written) > len(self.created)
        self.cost: int = min(sum([node.cost for node in nodes]), 2 * HANDOVER_COST)
        has_custom_ops = any(node.kind is Kind.CUSTOM for node in nodes)
        self.kind: int = USER if has_custom_ops else TINY if self.cost <= HANDOVER_COST else KERNEL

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
    """One call of a task. It has a source of an array, and its buffer, for each shared slot."""

    def __init__(
        self,
        task: CompiledTask,
        sources: list[Source],
        buffers: list[Buffer],
        keys: Any,
        native: bool,
        persistent: PersistentWrites | None,
    ) -> None:
        self.task = task
        self.sources = sources
        self.buffers = buffers
        self.keys = keys  # for its random ops
        self.native = native and task.device is CPU
        self.persistent = persistent
        self.error: Any = None  # from `attempt`, until it is turned into a failure
        self._lowered: Any = None
        self._pool_key: object = None
        self._workspace: Workspace | None = None
        self._frame: list[Any] = []
        self._failed_call = 0

    def __call__(self) -> None:
        """As an instruction: run the task, or what is left of it after an error in the caller."""
        if self.error is None and self.follows_failed_write():
            self.with_spoilt_inputs()
            return
        try:
            if self.error is None:
                self.attempt()
            if self.error is not None:
                error, self.error = self.error, None
                failed = self._lowered.units_of_batched_call[self._failed_call]
                units = self._lowered.units[failed.start : failed.stop]
                self._finish_after_failure(failed.stop, failures.fail_units(error, units))
        finally:
            self._release()

    def follows_failed_write(self) -> bool:
        """Whether another task of this call has failed to write a persistent tensor."""
        return self.persistent is not None and len(self.persistent.failed) > 0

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
        self._store_results()
        self._release()

    def with_spoilt_inputs(self) -> None:
        """Run what does not depend on a failed input. The runtime calls this if there is one."""
        task, running = self.task, failures.running_instruction()
        failed_writes = {} if self.persistent is None else self.persistent.failed
        failed: dict[Slot, Failure] = {}
        passed_on: dict[Failure, Failure] = {}
        for at in task.read:
            buffer, slot = self.buffers[at], task.lowered.shared_slots[at]
            failure = buffer.failure or failed_writes.get(buffer)
            if failure is None:
                continue
            if failure not in passed_on:
                passed_on[failure] = failure.passed_to(running)
            failed[slot] = passed_on[failure]
            if buffer.array is None:  # it was never computed, so no view can be taken of it
                self.sources[at] = buffer
                if at in task.written and buffer.spec.nbytes == slot.spec.nbytes >= 0:
                    buffer.fill(kernels.allocate(buffer.spec))  # the task may overwrite it
        try:
            self._begin()
            self._finish_after_failure(0, failed)
        finally:
            self._release()

    def _begin(self) -> list[Any]:
        task = self.task
        device = task.device
        lowered: Any = task.native_code() if self.native else task.lowered
        self._lowered = lowered
        self._pool_key = device.name if device is CPU else device._xp.cuda.get_current_stream().ptr
        workspace = self._workspace = task.workspaces.take(self._pool_key, device, lowered.nbytes)
        frame = self._frame = workspace.frame_for(lowered)
        for at, source in enumerate(self.sources):
            frame[at] = source.array
        if self.keys:
            for register, position in lowered.random_keys:
                frame[register] = self.keys[position]
        return frame

    def _finish_after_failure(self, first_unit: int, failed: dict[Slot, Failure]) -> None:
        """Run the remaining units, and mark each buffer that the task has failed to write."""
        failures.run_unaffected(self._lowered, first_unit, self._frame, failed)
        outcomes: dict[Buffer, Failure | None] = {}  # two arguments may be views of one buffer
        for at in self.task.written:
            buffer = self.buffers[at]
            # Overwriting a failed tensor clears its failure, but overwriting a part does not.
            remaining = None if isinstance(self.sources[at], Buffer) else buffer.failure
            failure = failed.get(self._lowered.shared_slots[at])
            outcomes[buffer] = failure or outcomes.get(buffer) or remaining
        lost_writes: dict[Buffer, Failure] = {}
        for buffer, failure in outcomes.items():
            if failure is not None and buffer.is_persistent():
                buffer.spoil(failures.running_instruction(), failure)  # only for this scope
                lost_writes[buffer] = failure
            else:
                buffer.failure = failure
        if self.persistent is not None:
            self.persistent.failed.update(lost_writes)
        else:  # the task is the whole call, so what it creates are the call's results
            fail_results([self.buffers[at] for at in self.task.created], lost_writes.values())
        self._store_results()

    def _store_results(self) -> None:
        for at in self.task.created:
            if self.buffers[at].failure is None:
                self.buffers[at].fill(self._frame[at])

    def _release(self) -> None:
        self._frame.clear()  # a failure's traceback would keep its arrays
        if self._workspace is not None:
            self.task.workspaces.give_back(self._pool_key, self._workspace)
            self._workspace = None
