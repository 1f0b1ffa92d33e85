"""The record of who last wrote a thing and who has read it since."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakValueDictionary

from mypy_extensions import mypyc_attr

from aioflow.runtime.pytree import tree_children

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure
    from aioflow.runtime.core.node import Node
    from aioflow.runtime.core.ownership import Owner

# Less than this is not worth counting: the bound on the number of instructions covers it.
HEAVY_BYTES: Final = 65536
_SAMPLE: Final = 8  # items of a container that stand for the rest
_CONTAINERS: Final[Any] = list, tuple, dict
# By the id of their largest part, so that results which share that, such as weights, count once.
_results: Final[Any] = WeakValueDictionary()


@mypyc_attr(weakrefs=True)
class Weight:
    """The size of a record's memory. It counts towards back-pressure once it is `orphaned`."""

    __slots__ = ("__weakref__", "counted", "home", "nbytes", "orphaned")

    def __init__(self, nbytes: int, orphaned: bool) -> None:
        self.nbytes = nbytes
        self.orphaned = orphaned  # only queued work refers to it
        self.counted = 0  # its present share of `Scheduler.held_bytes`
        self.home: object = None  # on a device, the launcher that allocated it


@mypyc_attr(allow_interpreted_subclasses=True)
class Record:
    """Holds unfinished nodes only, so a finished chain keeps nothing alive."""

    __slots__ = ("failed_writes", "failure", "readers", "traced_writer", "weight", "writer")

    def __init__(self) -> None:
        self.writer: Node | None = None
        self.readers: set[Node] | None = None
        self.failure: Failure | None = None
        # A list only if persistent, in place of `failure`. An entry fails readers in its scope.
        self.failed_writes: list[tuple[Owner, Failure]] | None = None
        self.weight: Weight | None = None
        self.traced_writer = 0  # the number of its last writer, once a trace has seen one

    def is_spoilable(self) -> bool:
        """Whether a writer that fails makes its readers fail."""
        return False

    def is_persistent(self) -> bool:
        """Whether it stays usable, for other scopes, after a write has failed."""
        return self.failed_writes is not None

    def is_ready(self) -> bool:
        """Whether anyone may read it at once: no write is pending, and none has failed."""
        return self.writer is None and self.failure is None and not self.failed_writes

    def spoil(self, writer: Node, failure: Failure) -> None:
        """`writer` has not done its write."""
        if not self.is_persistent():
            if self.is_spoilable():
                self.failure = failure
        elif writer.owner is not None and self.failed_writes is not None:
            entry = writer.owner, failure
            if entry not in self.failed_writes:
                self.failed_writes = [*self.failed_writes, entry]  # others may be iterating it
                if writer.owner.failed_writes is not None:
                    writer.owner.failed_writes.append(failure)

    def discard(self) -> None:
        """Let go of the memory behind it, which nothing will ask for again."""


# Made at run time: a compiled subclass can have weak references only if its base has.
_Result: Final[Any] = type("_Result", (Record,), {"__slots__": ("__weakref__",)})


def record_for_result(value: Any) -> Record | None:
    """A record with the weight of what a user's function returned, if that is large."""
    if value is None or type(value) is int or type(value) is float:
        return None
    heavy: list[Any] = []
    try:
        nbytes = _estimate_bytes(value, 2, heavy)
    except Exception:  # from a user's `nbytes`, or a container that another thread changes
        return None
    if nbytes < HEAVY_BYTES:
        return None
    key = max(heavy)[1] if heavy else id(value)
    record: Record | None = _results.get(key)
    if record is None:
        record = _results[key] = _Result()
        record.weight = Weight(nbytes, True)
    return record


def _estimate_bytes(value: Any, depth: int, heavy: list[Any]) -> int:
    """Adds to `heavy` the size and the id of each large block of memory."""
    if isinstance(value, _CONTAINERS):
        total = count = 0
        if depth:
            for item in islice(value.values() if isinstance(value, dict) else value, _SAMPLE):
                total += _estimate_bytes(item, depth - 1, heavy)
                count += 1
        return total * len(value) // max(count, 1)
    # Asked of the type, so that no proxy's __getattr__ runs.
    kind, owner = type(value), value
    nbytes: Any = 0
    if isinstance(value, (bytes, bytearray, str)):
        nbytes = len(value)
    elif hasattr(kind, "_loader"):  # a tensor, whose `nbytes` may block
        nbytes, owner = max(value._spec.nbytes, 0), value._buffer
    elif hasattr(kind, "nbytes"):
        nbytes = value.nbytes
        if hasattr(kind, "base") and value.base is not None:  # a view
            owner = value.base
    elif hasattr(kind, "__dataclass_fields__"):  # other objects tend to refer to shared memory
        return _estimate_bytes(tree_children(value), depth, heavy)
    elif hasattr(kind, "getbands"):  # a Pillow image
        nbytes = value.width * value.height * len(value.getbands())
    elif hasattr(kind, "itertuples"):  # a pandas DataFrame
        nbytes = 8 * int(value.size)
    if not isinstance(nbytes, int):
        return 0
    if nbytes >= HEAVY_BYTES:
        heavy.append((nbytes, id(owner)))
    return nbytes
