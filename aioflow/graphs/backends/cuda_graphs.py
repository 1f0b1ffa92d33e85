"""Replays consecutive kernels of a GPU task as one CUDA graph.

A CUDA graph repeats the addresses that it was captured with. Temporaries and captured tensors keep
theirs. Arguments and results do not, so they are copied to and from buffers that do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aioflow.devices.cuda.kernels import C_TYPES, Kernel, kernel
from aioflow.graphs.ir import Slot
from aioflow.graphs.passes.backend import Frame

if TYPE_CHECKING:
    from aioflow.devices.cuda.capture import CudaGraph
    from aioflow.graphs.passes.lowering import LoweredTask

_MOST_COPIED_BYTES = 1 << 20  # on more, a kernel outlasts its launch, and a copy would not pay
_MOST_COPIES = 128  # in one kernel, whose parameters may take 4 KB
_ATTEMPTS = 3  # another thread's device-wide wait makes a capture fail


def can_have_fixed_address(slot: Slot) -> bool:
    """Whether a CUDA graph can have it at one address, at little cost."""
    spec = slot.spec
    if spec.nbytes <= 0 or spec.dtype is None or spec.dtype.name not in C_TYPES:
        return False
    return spec.nbytes <= _MOST_COPIED_BYTES or slot.captured is not None or slot.planned


def new_replayer(units: range, lowered: LoweredTask) -> _Replayer | None:
    """None if it would take as many launches as the units themselves."""
    found = _Replayer(units, lowered)
    return found if len(units) > 1 + len(found.copies_in) + len(found.copies_out) else None


def kernels_of(lowered: LoweredTask) -> list[Kernel]:
    replayers = [each for each, _ in lowered.batched_calls if isinstance(each, _Replayer)]
    return [copy.kernel for each in replayers for copy in (*each.copies_in, *each.copies_out)]


class _Copies:
    """Copies several arrays from one frame to another, in one launch."""

    def __init__(self, slots: Sequence[Slot], lowered: LoweredTask) -> None:
        self._registers = [(lowered.slot_register(slot), slot.spec.size) for slot in slots]
        self._longest = max(slot.spec.size for slot in slots)
        c_types = [C_TYPES[slot.spec.dtype.name] for slot in slots]  # type: ignore[union-attr]
        parameters = [
            f"const {c}* from{n}, {c}* to{n}, long long size{n}" for n, c in enumerate(c_types)
        ]
        loops = [f"FOR_EACH(i, size{n}) to{n}[i] = from{n}[i];" for n in range(len(c_types))]
        body = f'extern "C" __global__ void copies({", ".join(parameters)}) {{ {" ".join(loops)} }}'
        self.kernel = kernel(body, "copies")

    def run(self, source: Frame, target: Frame) -> None:
        arguments = [
            each for at, size in self._registers for each in (source[at], target[at], size)
        ]
        self.kernel.launch_over(self._longest, *arguments)


class _StreamState:
    """Belongs to one workspace, and so to one stream."""

    def __init__(self) -> None:
        self.attempts = 0
        self.captured: CudaGraph | None = None
        self.fixed: Frame = []


class _Replayer:
    """Launches its units one by one in the first call, and as a CUDA graph from the second."""

    def __init__(self, units: range, lowered: LoweredTask) -> None:
        self._device: Any = lowered.device
        self._state_register, self._calls = lowered.backend_state, lowered.kernel_calls_of(units)
        own = lowered.units[units.start : units.stop]
        nodes = [node for unit in own for node in unit.nodes]
        made = {ref.slot for node in nodes for ref in node.targets[: node.num_results]}
        written = {ref.slot for node in nodes for ref in node.targets}
        slots = {slot: None for unit in own for slot in unit.slots if not slot.planned}
        self._captured_registers = [
            lowered.slot_register(slot) for slot in slots if slot.captured is not None
        ]
        copied = [slot for slot in slots if slot.captured is None]
        self._copied = [(lowered.slot_register(slot), slot.spec) for slot in copied]
        self.copies_in = _in_batches([slot for slot in copied if slot not in made], lowered)
        self.copies_out = _in_batches([slot for slot in copied if slot in written], lowered)

    def __call__(self, frame: Frame) -> None:
        state: _StreamState | None = frame[self._state_register].get(self)
        if state is None:  # a graph that is called once pays for no capture
            state = frame[self._state_register][self] = _StreamState()
        elif state.captured is not None:
            # The CUDA graph is out of date if a captured tensor has been given another array.
            if any(frame[at] is not state.fixed[at] for at in self._captured_registers):
                self._capture(state, frame)
        elif state.attempts < _ATTEMPTS:
            state.attempts += 1
            self._capture(state, frame)
        if state.captured is None:
            self._launch_each(frame)
            return
        for copies in self.copies_in:
            copies.run(frame, state.fixed)
        state.captured.launch()
        for copies in self.copies_out:
            copies.run(state.fixed, frame)

    def _capture(self, state: _StreamState, frame: Frame) -> None:
        state.captured, fixed = None, frame.copy()
        for register, spec in self._copied:
            fixed[register] = self._device._empty(spec.shape, spec.dtype)
        state.captured = self._device._capture(lambda: self._launch_each(fixed))
        # The frame's other arrays belong to this call, and must not be kept alive.
        kept = {*self._captured_registers, *[register for register, _ in self._copied]}
        state.fixed = [each if at in kept else None for at, each in enumerate(fixed)]

    def _launch_each(self, frame: Frame) -> None:
        for function, get_arguments in self._calls:
            function(*get_arguments(frame))


def _in_batches(slots: Sequence[Slot], lowered: LoweredTask) -> list[_Copies]:
    starts = range(0, len(slots), _MOST_COPIES)
    return [_Copies(slots[start : start + _MOST_COPIES], lowered) for start in starts]
