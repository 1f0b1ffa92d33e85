"""Replays a stretch of a GPU task as one CUDA graph.

A CUDA graph repeats the addresses that it was captured with. Temporaries and captured tensors keep
theirs. Arguments and results do not, so they are copied to and from places that do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aioflow.devices.cuda.kernels import C_TYPES, Kernel, kernel
from aioflow.graphs.ir import Slot
from aioflow.graphs.passes.backend import Frame

if TYPE_CHECKING:
    from aioflow.devices.cuda.capture import Captured
    from aioflow.graphs.passes.lowering import LoweredTask

_MOST_COPIED_BYTES = 1 << 20  # on more, a kernel outlasts its launch, and a copy would not pay
_MOST_COPIES = 128  # in one kernel, whose parameters may take 4 KB
_ATTEMPTS = 3  # another thread's device-wide wait makes a capture fail


def has_steady_place(slot: Slot) -> bool:
    """Whether a CUDA graph can have it at one address, at little cost."""
    spec = slot.spec
    if spec.nbytes <= 0 or spec.dtype is None or spec.dtype.name not in C_TYPES:
        return False
    return spec.nbytes <= _MOST_COPIED_BYTES or slot.captured is not None or slot.planned


def stretch(units: range, lowered: LoweredTask) -> _Stretch | None:
    """None if it would take as many launches as the units themselves."""
    found = _Stretch(units, lowered)
    return found if len(units) > 1 + len(found.inward) + len(found.outward) else None


def kernels_of(lowered: LoweredTask) -> list[Kernel]:
    stretches = [each for each, _ in lowered.batched_calls if isinstance(each, _Stretch)]
    return [copy.kernel for each in stretches for copy in (*each.inward, *each.outward)]


class _Copies:
    """Several arrays from one frame to another, in one launch."""

    def __init__(self, slots: Sequence[Slot], lowered: LoweredTask) -> None:
        self._places = [(lowered.base(slot), slot.spec.size) for slot in slots]
        self._longest = max(slot.spec.size for slot in slots)
        kinds = [C_TYPES[slot.spec.dtype.name] for slot in slots]  # type: ignore[union-attr]
        parameters = [
            f"const {c}* from{n}, {c}* to{n}, long long size{n}" for n, c in enumerate(kinds)
        ]
        loops = [f"FOR_EACH(i, size{n}) to{n}[i] = from{n}[i];" for n in range(len(kinds))]
        body = f'extern "C" __global__ void copies({", ".join(parameters)}) {{ {" ".join(loops)} }}'
        self.kernel = kernel(body, "copies")

    def run(self, source: Frame, target: Frame) -> None:
        arguments = [each for at, size in self._places for each in (source[at], target[at], size)]
        self.kernel.launch_over(self._longest, *arguments)


class _State:
    """Belongs to one workspace, and so to one stream."""

    def __init__(self) -> None:
        self.attempts = 0
        self.captured: Captured | None = None
        self.steady: Frame = []


class _Stretch:
    def __init__(self, units: range, lowered: LoweredTask) -> None:
        self._device: Any = lowered.device
        self._notes, self._calls = lowered.notes, lowered.kernel_calls_of(units)
        own = lowered.units[units.start : units.stop]
        nodes = [node for unit in own for node in unit.nodes]
        made = {ref.slot for node in nodes for ref in node.targets[: node.num_results]}
        written = {ref.slot for node in nodes for ref in node.targets}
        slots = {slot: None for unit in own for slot in unit.slots if not slot.planned}
        self._held = [lowered.base(slot) for slot in slots if slot.captured is not None]
        moving = [slot for slot in slots if slot.captured is None]
        self._moving = [(lowered.base(slot), slot.spec) for slot in moving]
        self.inward = _in_batches([slot for slot in moving if slot not in made], lowered)
        self.outward = _in_batches([slot for slot in moving if slot in written], lowered)

    def __call__(self, frame: Frame) -> None:
        state: _State | None = frame[self._notes].get(self)
        if state is None:  # a graph that is called once pays for no capture
            state = frame[self._notes][self] = _State()
        elif state.captured is not None:
            if any(frame[at] is not state.steady[at] for at in self._held):
                self._capture(state, frame)
        elif state.attempts < _ATTEMPTS:
            state.attempts += 1
            self._capture(state, frame)
        if state.captured is None:
            self._launch_each(frame)
            return
        for copies in self.inward:
            copies.run(frame, state.steady)
        state.captured.launch()
        for copies in self.outward:
            copies.run(state.steady, frame)

    def _capture(self, state: _State, frame: Frame) -> None:
        state.captured, steady = None, frame.copy()
        for place, spec in self._moving:
            steady[place] = self._device._empty(spec.shape, spec.dtype)
        state.captured = self._device._capture(lambda: self._launch_each(steady))
        # The rest of the frame is this call's, and must go with it.
        kept = {*self._held, *[place for place, _ in self._moving]}
        state.steady = [each if at in kept else None for at, each in enumerate(steady)]

    def _launch_each(self, frame: Frame) -> None:
        for function, get_arguments in self._calls:
            function(*get_arguments(frame))


def _in_batches(slots: Sequence[Slot], lowered: LoweredTask) -> list[_Copies]:
    starts = range(0, len(slots), _MOST_COPIES)
    return [_Copies(slots[start : start + _MOST_COPIES], lowered) for start in starts]
