"""What the instruction of one task runs."""

from __future__ import annotations

from collections.abc import Sequence, Set
from operator import length_hint
from typing import Any

from aioflow.devices import CPU
from aioflow.graphs import failures, native
from aioflow.graphs.backends import Backend
from aioflow.graphs.branches import Task
from aioflow.graphs.codegen import jit
from aioflow.graphs.lowering import Lowered
from aioflow.graphs.memory import Workspaces
from aioflow.graphs.nodes import Kind, Slot, slots_of
from aioflow.runtime.failure import Failure
from aioflow.runtime.states import KERNEL, TINY, USER
from aioflow.tensor.ops import TINY_ELEMENTS
from aioflow.tensor.storage import Buffer, Source

_TINY_MICROSECONDS = 100


class Replay:
    """Called with a source and a buffer for each of its ports. Any number of calls may overlap."""

    def __init__(
        self, task: Task, shared: Set[Slot], workspaces: Workspaces, backend: Backend
    ) -> None:
        nodes = task.nodes
        ports = [slot for slot in slots_of(nodes) if slot in shared]
        self.device = task.device
        self.lowered = Lowered(task.regions, ports, backend)
        self.compiled: Lowered | None = None  # to native code; set under the lock of `jit`
        self._task, self._workspaces = task, workspaces
        made = {ref.slot for node in nodes for ref in node.targets[: node.made]}
        written = {ref.slot for node in nodes for ref in node.targets}
        lent = {ref.slot for node in nodes if node.kind is Kind.USER for ref in node.refs}
        self.made = [at for at, slot in enumerate(ports) if slot in made]
        self.read = [at for at, slot in enumerate(ports) if slot not in made]
        self.written = [at for at, slot in enumerate(ports) if slot in written]
        self.lent = [at for at, slot in enumerate(ports) if slot in lent]
        self.kind = self._kind(backend)

    @property
    def latest(self) -> Lowered:
        return self.compiled if self.compiled and native.is_enabled() else self.lowered

    def compile(self) -> None:
        if self.device is not CPU:
            from aioflow.graphs import gpu

            gpu.compile_kernels(self.lowered)
        elif native.is_enabled():
            self._in_native_code()

    def __call__(
        self,
        sources: Sequence[Source],
        buffers: Sequence[Buffer],
        keys: Sequence[Any],
        in_native_code: bool,
        spoilt: failures.Spoilt | None = None,
    ) -> None:
        device = self.device
        lowered = self._in_native_code() if in_native_code and device is CPU else self.lowered
        home = device if device is CPU else device._xp.cuda.get_current_stream().ptr
        workspace = self._workspaces.take(home, device, lowered.nbytes)
        frame: list[Any] = []
        try:
            prepared = workspace.prepared.get(lowered)
            if prepared is None:
                prepared = workspace.prepared[lowered] = lowered.new_frame(workspace.block)
            frame = prepared.copy()
            frame[: len(sources)] = [source.array for source in sources]
            for place, position in lowered.drawn:
                frame[place] = keys[position]
            done = 0
            if not spoilt:
                calls = iter(lowered.fast_calls)
                try:
                    for function, pick in calls:
                        function(*pick(frame))
                except Exception as error:
                    failed = lowered.covered[-1 - length_hint(calls)]
                    spoilt = failures.spoilt_by(error, lowered.units[failed.start : failed.stop])
                    done = failed.stop
            if spoilt:
                written = {at: buffers[at] for at in self.written}
                failures.finish(lowered, done, frame, written, spoilt)
            for at in self.made:
                if buffers[at].failure is None:
                    buffers[at].fill(frame[at])
        finally:
            frame.clear()  # a failure's traceback holds it
            self._workspaces.give_back(home, workspace)

    def _aioflow_salvage(
        self,
        sources: Sequence[Source],
        buffers: Sequence[Buffer],
        keys: Sequence[Any],
        in_native_code: bool,
    ) -> None:
        """Called instead if something that it reads is spoilt."""
        running, spoilt, sources = failures.running(), {}, list(sources)
        passed: dict[Failure, Failure] = {}
        for at in self.read:
            buffer, slot = buffers[at], self.lowered.ports[at]
            if (failure := buffer.failure) is None:
                continue
            if failure not in passed:
                passed[failure] = failure.passed_to(running)
            spoilt[slot] = passed[failure]
            if buffer.array is None:
                sources[at] = buffer
                if at in self.written and buffer.spec.nbytes == slot.spec.nbytes >= 0:
                    buffer.fill(self.device._empty(buffer.spec.shape, buffer.spec.dtype))  # type: ignore[arg-type]
        # Writing all of an argument that is part of a spoilt tensor does not heal that tensor.
        parts = [at for at in self.written if not isinstance(sources[at], Buffer)]
        unhealed = {at: buffers[at].failure for at in parts}
        self(sources, buffers, keys, in_native_code, spoilt)
        for at, failure in unhealed.items():
            buffers[at].failure = buffers[at].failure or failure

    def _in_native_code(self) -> Lowered:
        if self.compiled is None:
            with jit.lock:
                self.compiled = self.compiled or native.lower(self._task, self.lowered)
        return self.compiled

    def _kind(self, backend: Backend) -> int:
        nodes = self._task.nodes
        if any(node.kind is Kind.USER for node in nodes):
            return USER
        sizes = [slot.spec.size for unit in self.lowered.units for slot in unit.slots]
        if self.device is not CPU or not all(0 <= size <= TINY_ELEMENTS for size in sizes):
            return KERNEL
        return TINY if backend.microseconds(nodes) < _TINY_MICROSECONDS else KERNEL
