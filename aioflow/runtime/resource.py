"""The record of who last wrote a thing and who has read it since. Guarded by the ledger's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from aioflow.runtime.ledger import ledger

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.instruction import Instruction

# Less than this is not worth counting: the bound on the number of instructions covers it.
HEAVY_BYTES = 64 << 10


class Record:
    """Holds unfinished instructions only, so a finished chain keeps nothing alive."""

    __slots__ = ("failure", "readers", "traced_writer", "weight", "writer")
    spoilable: ClassVar[bool] = False

    writer: Instruction[Any] | None
    readers: set[Instruction[Any]] | None
    failure: Failure | None
    weight: Weight | None
    traced_writer: int  # the number of its last writer; unset until a trace has seen it

    def discard(self) -> None:
        """Let go of the memory behind it, which nothing will ask for again."""

    def recount(self) -> None:
        """Bring this record's share of the queue's bytes up to date."""
        weight = self.weight
        if weight is not None:
            queued = self.writer is not None or bool(self.readers)
            owed = weight.nbytes if queued and weight.orphaned else 0
            ledger.held_bytes += owed - weight.counted
            weight.counted = owed


class Weight:
    """The memory behind a record. It counts against the queue once only the queue wants it."""

    __slots__ = ("counted", "home", "nbytes", "orphaned")

    def __init__(self, nbytes: int, *, orphaned: bool) -> None:
        self.nbytes = nbytes
        self.orphaned = orphaned
        self.counted = 0
        self.home: object = None  # on a device, the launcher that allocated it


class Resource(Record):
    """Stands for a file, a model or anything else that is not a tensor in `reads` and `writes`.

    It only orders: a writer that fails or is cancelled does not spoil it.
    """

    __slots__ = ("__weakref__", "name")

    def __init__(self, name: str = "resource") -> None:
        self.writer = self.readers = self.failure = self.weight = None
        self.name = name

    def __repr__(self) -> str:
        return f"Resource({self.name!r})"
