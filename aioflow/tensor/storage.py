"""The memory behind tensors. Instructions hold these, never the tensors themselves.

That is how the runtime can tell when only the queue still wants a buffer: it then counts towards
back-pressure, and the last op to read it may write its result there.
"""

from __future__ import annotations

from collections.abc import Callable

from aioflow.devices.interface import Array
from aioflow.runtime.ledger import change, ledger
from aioflow.runtime.resource import HEAVY_BYTES, Record
from aioflow.tensor.holdings import Holding
from aioflow.tensor.layout import Layout
from aioflow.tensor.spec import Spec


class Buffer(Record):
    """A C-contiguous array, allocated when its first writer runs, and the record of its users."""

    __slots__ = ("array", "shared", "spec")
    spoilable = True

    spec: Spec
    array: Array
    shared: bool  # whether users' code may hold the array too

    def fill(self, array: Array) -> None:
        self.array = array
        if self.weight is not None:
            self.weight.nbytes = array.nbytes

    def has_one_reader(self, writer: object = None) -> bool:
        """Whether one instruction alone reads it, nothing but `writer` writes it, and no user's
        code holds its array. If no tensor is left on it either, that reader may have the array."""
        return not self.shared and self.writer is writer and len(self.readers or ()) == 1

    def discard(self) -> None:
        if self.weight is not None and not self.shared:
            self.array, self.weight.nbytes = None, 0
            self.recount()

    def new_claim(self) -> Claim | None:
        if 0 <= self.spec.nbytes < HEAVY_BYTES:
            return None
        self.weight = Holding(0 if self.array is None else self.array.nbytes, self.spec.device)
        return Claim(self)


def new_buffer(spec: Spec, array: Array = None) -> Buffer:
    """A class with no `__init__` is made in half the time, which the operators rely on."""
    buffer = Buffer()
    buffer.writer = buffer.readers = buffer.failure = buffer.weight = None
    buffer.spec, buffer.array, buffer.shared = spec, array, False
    return buffer


class Claim:
    """Held by every tensor on a large buffer and by nothing else."""

    __slots__ = ("_buffer",)

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def __del__(self) -> None:
        buffer = getattr(self, "_buffer", None)
        if buffer is not None and buffer.weight is not None:
            buffer.weight.orphaned = True
            # Once the session has closed, a frozen daemon thread may hold the lock for good.
            if buffer.weight.nbytes and (buffer.writer or buffer.readers) and not ledger.closed:
                change(buffer.recount)


class View:
    """Part of a buffer, or all of it in another arrangement."""

    __slots__ = ("buffer", "layout", "writable")

    def __init__(self, buffer: Buffer, layout: Layout, *, writable: bool) -> None:
        self.buffer = buffer
        self.layout = layout
        self.writable = writable

    @property
    def array(self) -> Array:
        buffer = self.buffer
        return buffer.spec.device._view(buffer.array, *self.layout)


class LateView:
    """A view of a tensor whose shape was not known yet: it is taken from the array on each use."""

    __slots__ = ("parent", "take", "writable")

    def __init__(self, parent: Source, take: Callable[[Array], Array], *, writable: bool) -> None:
        self.parent = parent
        self.take = take
        self.writable = writable

    @property
    def array(self) -> Array:
        return self.take(self.parent.array)


class Scalar:
    """A Python number among an op's operands."""

    __slots__ = ("array",)

    def __init__(self, value: complex) -> None:
        self.array: Array = value


Source = Buffer | View | LateView | Scalar
