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


class Route(NamedTuple):
    """Where a call waits its turn, and which calls of the other ranks it meets."""

    traffic: int  # ORDERED, KEYED or POINT_TO_POINT
    order: str  # calls with the same order are announced in issue order
    channel: str  # the nth call on a channel is matched with each other rank's nth
    key: str | None = None  # as text


class Arguments:
    """What a call's issuer asks for. It sets these before the call is issued."""

    name: str  # of the collective that the transports run
    alias: str  # what its issuer calls it; torch's gather is an all_to_all, for example
    group: Group
    route: Route
    timeout: float | None = None  # seconds, in place of the option `collective_timeout`
    rejection: str | None = None  # why its arguments were refused, for the other ranks to hear

    # Its tensors. A barrier has none, and a recv no source.
    device: Device = CPU
    source: Source | None = None
    buffer: Buffer | None = None  # of the result
    target: Source | None = None  # the part of `buffer` that it fills

    # Arguments that only some calls take.
    reduction = ""
    root: int | None = None  # a position in the group
    sent_rows: tuple[int, ...] | None = None  # to each position, if an all_to_all is uneven
    expected_rows: tuple[int, ...] | None = None  # from each position, if the issuer knows
    expected: tuple[Shape, DType] | None = None  # of a message that is received into a tensor
    tag: int | None = None  # of torch's send or recv, shown in place of the key made from it

    # Its place in the runtime.
    instruction: Node | None = None
    stream_marker: Node | None = None  # with overlap=False, its place on the current stream


class Call(Arguments):
    """A call's progress, in four stages. Once it is ready, the engine's mutex guards it."""

    # 1. Its input is ready, or has failed.
    ready = False
    since = 0.0  # when it last made progress; timeouts count from here
    failure: Failure | None = None
    # 2. It is announced.
    header: Header
    input: Array = None  # on the CPU, `source` and `target` as flat arrays
    output: Array = None
    # 3. Every rank's header has come, and it is in flight.
    headers: list[Header]  # by position in the group
    steps: Steps | None = None
    requests: list[Any]  # the transport's sends and receives that it waits for
    launch: Node | None = None  # on a GPU, the instruction that calls NCCL
    # 4. It has completed or failed.
    ended = False

    def __init__(self, name: str, group: Group, route: Route) -> None:
        self.name = self.alias = name
        self.group = group
        self.route = route
        self.requests = []

    @property
    def position(self) -> int:
        assert self.group.rank is not None
        return self.group.rank

    @property
    def title(self) -> str:
        if self.tag is not None:
            return f"{self.alias} with tag {self.tag}"
        key = self.route.key
        return self.alias if key is None else f"{self.alias} with key {key}"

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
        self.source = self.buffer = self.target = self.input = self.output = None
        self.instruction = self.stream_marker = self.launch = self.steps = self.failure = None


class IncomingMessage(Call):
    """Fetches another rank's `send` into a new buffer, perhaps before its `recv` is issued."""

    receiver: Call | None = None  # that `recv`, once they are matched
    error: BaseException | None = None  # for the `recv` to raise
