"""One rank's side of one collective, and what it tells the others about it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import Failure, Node
from aioflow.tensor import COLLECTIVE_SNAPSHOT, Buffer, Source

if TYPE_CHECKING:
    from aioflow.dist.groups import Group

# A call's work once all ranks have arrived. It yields the MPI requests that it is waiting for,
# or None to be asked again later.
Steps = Iterator[list[Any] | None]


class Signature(NamedTuple):
    """What must be the same on every rank."""

    name: str
    detail: str  # the reduction or the root
    shape: Shape
    dtype: str
    on_gpu: bool

    def spec(self) -> tuple[Shape, DType]:
        return self.shape, np.dtype(self.dtype)


class Header(NamedTuple):
    """Says that a rank has arrived. It travels as a plain tuple."""

    serial: int  # the tag of the data that this rank sends for the call
    signature: tuple[Any, ...]
    line: str
    trouble: str | None  # why this rank cannot take part
    payload: bytes | None  # a small input whole, or on a GPU the NCCL communicator's id


class Call:
    """Filled in by its issuer. From `Transport.begin` on, only the transport touches it."""

    name: str
    group: Group
    traffic: int
    label: str | None = None  # its key, as text
    order: str  # calls with the same order are announced in issue order
    channel: str  # the nth call on a channel meets the nth of each other rank
    device: Device = CPU
    source: Source | None = None
    buffer: Buffer | None = None  # of the result
    target: Source | None = None
    reduction = ""
    root = 0  # a position in the group
    bfloat16 = False  # whether its 16-bit integers stand for that
    expected: tuple[Shape, DType] | None = None  # of a message that is received into a tensor
    entry: Node | None = None  # its turn on the current stream, without overlap
    refusal: str | None = None  # why it was rejected at issue
    instruction: Node | None = None

    ready = False
    ended = False
    failure: Failure | None = None
    since = 0.0  # when it last got anywhere
    header: Header
    headers: list[Header]  # by position in the group
    input: Array = None
    output: Array = None
    steps: Steps | None = None
    requests: list[Any]
    launch: Node | None = None  # on a GPU
    heir: Call | None = None  # of a message: the `recv` that has claimed it
    error: BaseException | None = None  # of a message

    def __init__(self, name: str, group: Group, traffic: int, order: str, channel: str) -> None:
        self.name = name
        self.group = group
        self.traffic = traffic
        self.order = order
        self.channel = channel
        self.requests = []

    @property
    def position(self) -> int:
        assert self.group.rank is not None
        return self.group.rank

    @property
    def title(self) -> str:
        return self.name if self.label is None else f"{self.name} with key {self.label}"

    def repeated(self) -> Call:
        """A new call like this one, which has not been issued."""
        twin = copy.copy(self)
        twin.requests = []
        return twin

    def snapshot(self) -> Array:
        """A copy of a small result, for those who await it; otherwise None."""
        buffer = self.buffer
        if buffer is None or self.device is not CPU or buffer.array.nbytes > COLLECTIVE_SNAPSHOT:
            return None
        return buffer.array.copy()

    def let_go(self) -> None:
        """Drop its arrays, as it may stay on its channel until the other ranks' headers come."""
        self.source = self.buffer = self.target = self.input = self.output = self.heir = None
        self.instruction = self.entry = self.launch = self.steps = self.failure = None
