"""What the instruction of one task runs."""

from __future__ import annotations

import bisect
from collections.abc import Sequence, Set
from operator import length_hint
from typing import Any

from aioflow.devices import CPU
from aioflow.graphs import backends, blame
from aioflow.graphs.branches import Task
from aioflow.graphs.lowering import Frame, Lowered, Unit
from aioflow.graphs.memory import Workspaces
from aioflow.graphs.nodes import Kind, Slot
from aioflow.runtime.context import enclosing_instruction
from aioflow.runtime.failure import Failure
from aioflow.runtime.states import KERNEL, TINY, USER
from aioflow.tensor.storage import Buffer, Source

_TINY_MICROSECONDS = 100


class Replay:
    """Called with a source and a buffer for each of its ports. Any number of calls may overlap."""

    def __init__(self, task: Task, shared: Set[Slot], workspaces: Workspaces) -> None:
        self.task = task
        self.device = task.device
        self.lowered = Lowered(task, shared)
        self._workspaces = workspaces
        nodes, ports = task.nodes, self.lowered.ports
        made = {ref.slot for node in nodes for ref in node.targets[: node.made]}
        written = {ref.slot for node in nodes for ref in node.targets}
        lent = {ref.slot for node in nodes if node.kind is Kind.USER for ref in node.refs}
        self.made = [at for at, slot in enumerate(ports) if slot in made]
        self.read = [at for at, slot in enumerate(ports) if slot not in made]
        self.written = [at for at, slot in enumerate(ports) if slot in written]
        self.lent = [at for at, slot in enumerate(ports) if slot in lent]
        if any(node.kind is Kind.USER for node in nodes):
            self.kind = USER
        else:
            small = all(
                0 <= slot.spec.size < 1 << 14 for unit in self.lowered.units for slot in unit.slots
            )
            quick = backends.of(self.device).microseconds(nodes) < _TINY_MICROSECONDS
            self.kind = TINY if small and quick and self.device is CPU else KERNEL

    def __call__(
        self, sources: Sequence[Source], buffers: Sequence[Buffer], keys: Sequence[Any]
    ) -> None:
        lowered, device = self.lowered, self.device
        home = device if device is CPU else device._xp.cuda.get_current_stream().ptr
        workspace = self._workspaces.take(home, device, lowered.nbytes)
        try:
            frame = workspace.prepared.get(self)
            if frame is None:
                frame = workspace.prepared[self] = lowered.new_frame(workspace.block)
            frame = frame.copy()
            frame[: len(sources)] = [source.array for source in sources]
            for place, position in lowered.drawn:
                frame[place] = keys[position]
            calls = iter(lowered.calls)
            try:
                for function, pick in calls:
                    function(*pick(frame))
            except Exception as error:
                failed = len(lowered.calls) - length_hint(calls) - 1
                at = bisect.bisect(lowered.starts, failed) - 1
                spoilt: dict[Slot, Failure] = {}
                self._fail(lowered.units[at], error, spoilt)
                self._run_the_rest(at + 1, frame, buffers, spoilt)
            else:
                for at in self.made:
                    buffers[at].fill(frame[at])
        finally:
            self._workspaces.give_back(home, workspace)

    def _run_the_rest(
        self, first: int, frame: Frame, buffers: Sequence[Buffer], spoilt: dict[Slot, Failure]
    ) -> None:
        """Go on after a failure, which spoils only what depends on it."""
        lowered = self.lowered
        for at in range(first, len(lowered.units)):
            unit = lowered.units[at]
            read = (slot for node in unit.nodes for slot in node.reads())
            failure = next((spoilt[slot] for slot in read if slot in spoilt), None)
            if failure is not None:
                spoilt.update(dict.fromkeys(_written(unit), failure))
                continue
            try:
                for function, pick in lowered.calls[lowered.starts[at] : lowered.starts[at + 1]]:
                    function(*pick(frame))
            except Exception as error:
                self._fail(unit, error, spoilt)
            else:
                for slot in _written(unit):
                    spoilt.pop(slot, None)
        for at in self.written:
            buffers[at].failure = spoilt.get(lowered.ports[at])
        for at in self.made:
            if frame[at] is not None:
                buffers[at].fill(frame[at])
        frame.clear()  # the failure's traceback holds it

    def _fail(self, unit: Unit, error: Exception, spoilt: dict[Slot, Failure]) -> None:
        running = enclosing_instruction()
        assert running is not None
        launcher = running._lane.launcher
        if launcher is not None and launcher.explain(running, error) is not None:
            raise error  # the device is lost
        if len(unit.nodes) == 1 or not getattr(error, "__notes__", None):
            blame.note(unit.nodes[-1], error)
        failure = Failure(running, error)
        failure.record_unseen()
        spoilt.update(dict.fromkeys(_written(unit), failure))


def _written(unit: Unit) -> list[Slot]:
    return [ref.slot for node in unit.nodes for ref in node.targets]
