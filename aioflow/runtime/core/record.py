"""The record of who last wrote a thing and who has read it since."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from mypy_extensions import mypyc_attr

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure
    from aioflow.runtime.core.node import Node

# Less than this is not worth counting: the bound on the number of instructions covers it.
HEAVY_BYTES: Final = 65536


@mypyc_attr(weakrefs=True)
class Weight:
    """The memory behind a record. It counts against the queue once only the queue wants it."""

    __slots__ = ("__weakref__", "counted", "home", "nbytes", "orphaned")

    def __init__(self, nbytes: int, orphaned: bool) -> None:
        self.nbytes = nbytes
        self.orphaned = orphaned
        self.counted = 0
        self.home: object = None  # on a device, the launcher that allocated it


@mypyc_attr(allow_interpreted_subclasses=True)
class Record:
    """Holds unfinished nodes only, so a finished chain keeps nothing alive."""

    __slots__ = ("failure", "readers", "traced_writer", "weight", "writer")

    def __init__(self) -> None:
        self.writer: Node | None = None
        self.readers: set[Node] | None = None
        self.failure: Failure | None = None
        self.weight: Weight | None = None
        self.traced_writer = 0  # the number of its last writer, once a trace has seen one

    def is_spoilable(self) -> bool:
        """Whether a writer that fails makes its readers fail."""
        return False

    def discard(self) -> None:
        """Let go of the memory behind it, which nothing will ask for again."""
