"""The memory behind tensors. Instructions hold buffers and views, never the tensors themselves.

That is how the runtime can tell when only the queue still wants a buffer: it then counts towards
back-pressure, and the last op to read it may write its result there.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from aioflow._platform import when_freed
from aioflow.devices import CPU
from aioflow.devices.interface import Array
from aioflow.runtime import HEAVY_BYTES, Operand, Record, orphan, recount
from aioflow.tensor.core.layout import Layout, is_row_major
from aioflow.tensor.core.memory_stats import Holding
from aioflow.tensor.core.spec import Spec, spec_of

_empty: Final[Any] = np.empty


class Buffer(Record):
    """A C-contiguous array, allocated when its first writer runs, and the record of its users."""

    __slots__ = ("array", "shared", "spec")

    def __init__(self, spec: Spec, array: Array = None) -> None:
        self.writer = None  # calling `Record.__init__` would add a tenth to an interpreted op
        self.readers = None
        self.failure = None
        self.failed_writes = None
        self.weight = None
        self.traced_writer = 0
        self.spec = spec
        self.array = array
        self.shared = False  # whether users' code may hold the array too

    def is_spoilable(self) -> bool:
        return True

    def is_persistent(self) -> bool:
        return self.failed_writes is not None and self.array is not None

    def fill(self, array: Array) -> None:
        self.array = array
        if self.weight is not None:
            self.weight.nbytes = array.nbytes

    def is_last_read(self, writer: object = None) -> bool:
        """Whether no tensor and no user's code can reach it again, one instruction alone reads it,
        and nothing but `writer` writes it. That reader may then have its array."""
        unreachable = self.weight is not None and self.weight.orphaned and not self.shared
        return unreachable and self.writer is writer and len(self.readers or ()) == 1

    def discard(self) -> None:
        if self.weight is not None and not self.shared:
            self.array, self.weight.nbytes = None, 0
            recount(self)

    def weigh(self) -> None:
        """Begin to count its memory, if that is large or unknown."""
        if self.weight is None and not 0 <= self.spec.nbytes < HEAVY_BYTES:
            self.weight = Holding(0 if self.array is None else self.array.nbytes, self.spec.device)

    def new_claim(self) -> object:
        """For its first tensor: a token that every tensor on it holds, and nothing else does."""
        self.weigh()
        if not isinstance(self.weight, Holding):
            return None
        token = _empty(0)
        self.weight.watch = when_freed(token, self._on_unclaimed)
        return token

    def _on_unclaimed(self, watch: object) -> None:
        orphan(self)


class View:
    """Part of a buffer, or all of it in another arrangement.

    It is made from its layout or, on the CPU, from its array, and finds the other when asked. A
    GPU's array is never kept, since its buffer may be freed early.
    """

    __slots__ = ("buffer", "known_array", "known_layout", "row_major", "writable")

    def __init__(
        self, buffer: Buffer, array: Array, layout: Any, row_major: bool, writable: bool
    ) -> None:
        self.buffer = buffer
        self.known_array = array
        self.known_layout = layout
        self.row_major = row_major
        self.writable = writable

    @property
    def layout(self) -> Layout:
        if self.known_layout is None:
            self.known_layout = _layout_in(self.buffer.array, self.known_array)
        layout: Layout = self.known_layout
        return layout

    @property
    def array(self) -> Array:
        if self.known_array is not None:
            return self.known_array
        device = self.buffer.spec.device
        array = device._view(self.buffer.array, *self.known_layout)
        if device is CPU:
            self.known_array = array
        return array


def view_of(buffer: Buffer, layout: Layout, writable: bool) -> View:
    return View(buffer, None, layout, is_row_major(layout.shape, layout.strides), writable)


def _layout_in(base: Array, part: Array) -> Layout:
    start = part.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    strides = tuple([step // part.itemsize for step in part.strides])
    return Layout(start // part.itemsize if part.size else 0, part.shape, strides)


class LateView:
    """A view of a tensor whose shape was not known yet: it is taken from the array on each use."""

    __slots__ = ("parent", "take", "writable")

    def __init__(self, parent: Source, take: Callable[[Array], Array], writable: bool) -> None:
        self.parent = parent
        self.take = take
        self.writable = writable

    @property
    def array(self) -> Array:
        return self.take(self.parent.array)


class Scalar:
    """A Python number among an op's operands."""

    __slots__ = ("array",)

    def __init__(self, value: Any) -> None:
        self.array: Array = value


Source = Buffer | View | LateView | Scalar


class Handle(Operand):
    """The fields of a `Tensor`, for the modules that its methods call."""

    __slots__ = ("_buffer", "_claim", "_spec", "_view")

    def __init__(
        self, buffer: Buffer, view: View | LateView | None, spec: Spec, claim: object
    ) -> None:
        self._buffer = buffer
        self._view = view
        self._spec = spec
        self._claim = claim

    def _latest_spec(self) -> Spec:
        """The spec, completed if the array that decides it has arrived."""
        if self._spec.nbytes < 0 and self._buffer.array is not None:
            array = (self._view or self._buffer).array
            self._spec = spec_of(tuple(array.shape), array.dtype, self._spec.device)
        return self._spec

    def _record(self, write: bool = False) -> Buffer:
        if write and self._view is not None and not self._view.writable:
            raise ValueError("submit: a read-only tensor cannot be in writes")
        self._buffer.shared = True
        return self._buffer

    def _loader(self, writable: bool) -> Callable[[], Any]:
        writable = writable and (self._view is None or self._view.writable)
        return partial(_lend, self._spec.device, self._view or self._buffer, writable)


def _lend(device: Any, source: Source, writable: bool) -> Any:
    return device._lend(source.array, writable=writable)
