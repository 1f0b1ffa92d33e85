"""One rank's side of one collective or message, and the header that describes it to the others."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import dtype_from_text
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import Failure, Node
from aioflow.tensor import COLLECTIVE_SNAPSHOT, Buffer, Source

if TYPE_CHECKING:
    from aioflow.dist.groups import Group

# A call's transfer, as a generator that the progress engine drives. It yields the requests that
# it is waiting for, or None to be resumed at the next poll.
Steps = Iterator[list[Any] | None]
# How many rows a rank sends to each position of its group and, if it knows, expects from each.
Rows = tuple[tuple[int, ...], tuple[int, ...] | None]
ANY_LENGTH = -1  # in a signature's shape


class Signature(NamedTuple):
    """What must be the same on every rank."""

    name: str
    detail: str  # the reduction or the root
    shape: Shape
    dtype: str
    on_gpu: bool

    def spec(self) -> tuple[Shape, DType]:
        return self.shape, dtype_from_text(self.dtype)


class Header(NamedTuple):
    """Tells the other ranks that this one has reached a call. Sent as a plain tuple."""

    serial: int  # the tag of the data that this rank sends for the call
    signature: tuple[Any, ...]
    line: str  # the `file:line` that issued the call
    problem: str | None  # why this rank cannot take part
    payload: bytes | None  # a small input whole, or on a GPU the NCCL communicator's id
    rows: Rows | None  # of a call whose parts may differ in length


class Call:
    """Filled in by its issuer. From `ProgressEngine.begin` on, the engine's mutex guards it."""

    name: str
    alias: str  # what its issuer calls it; torch's gather is an all_to_all, for example
    group: Group
    traffic: int
    label: str | None = None  # its key, as text
    order: str  # calls with the same order are announced in issue order
    channel: str  # the nth call on a channel is matched with each other rank's nth
    device: Device = CPU
    source: Source | None = None
    buffer: Buffer | None = None  # of the result
    target: Source | None = None  # the part of `buffer` that it fills
    reduction = ""
    root = 0  # a position in the group
    has_root = False
    # Rows for and from each position. The first makes an all_to_all uneven, as all_concat is.
    sent_rows: tuple[int, ...] | None = None
    expected_rows: tuple[int, ...] | None = None
    timeout: float | None = None  # seconds, in place of the option `collective_timeout`
    expected: tuple[Shape, DType] | None = None  # of a message that is received into a tensor
    stream_marker: Node | None = None  # with overlap=False, its place on the current stream
    rejection: str | None = None  # why it was rejected at issue
    instruction: Node | None = None

    ready = False
    ended = False
    failure: Failure | None = None
    since = 0.0  # when it last made progress; timeouts count from here
    header: Header
    headers: list[Header]  # by position in the group
    input: Array = None
    output: Array = None
    steps: Steps | None = None
    requests: list[Any]
    launch: Node | None = None  # the instruction that calls NCCL
    receiver: Call | None = None  # of an incoming message: the `recv` matched with it
    error: BaseException | None = None  # of an incoming message

    def __init__(self, name: str, group: Group, traffic: int, order: str, channel: str) -> None:
        self.name = self.alias = name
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
        return self.alias if self.label is None else f"{self.alias} with key {self.label}"

    @property
    def is_uneven(self) -> bool:
        return self.sent_rows is not None or self.name == "all_concat"

    def copy(self) -> Call:
        """A new call like this one, which has not been issued."""
        new = copy.copy(self)
        new.requests = []
        return new

    def snapshot(self) -> Array:
        """A copy of a small result, for those who await it; otherwise None."""
        buffer = self.buffer
        if buffer is None or self.device is not CPU or buffer.array.nbytes > COLLECTIVE_SNAPSHOT:
            return None
        return buffer.array.copy()

    def release(self) -> None:
        """Drop its arrays, since it may stay on its channel until the other ranks' headers come."""
        self.source = self.buffer = self.target = self.input = self.output = self.receiver = None
        self.instruction = self.stream_marker = self.launch = self.steps = self.failure = None
