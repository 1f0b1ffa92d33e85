"""An instruction as the scheduler sees it: a node of the dependency graph.

Other packages may read its fields, and change them only through the runtime's functions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure
    from aioflow.runtime.core.nesting import Nest
    from aioflow.runtime.core.ownership import Owner
    from aioflow.runtime.core.record import Record
    from aioflow.runtime.core.run_queue import RunQueue

# A node's place in the order. Its outcome (`done`) is a separate matter: a cancelled node is done
# at once, but stays in the graph while it orders earlier and later users of what it writes.
NEW: Final = 0  # not yet issued
WAITING: Final = 1
READY: Final = 2
RUNNING: Final = 3
FINISHED: Final = 4  # ran or was cancelled; held back by predecessors or by nested work
LAUNCHED: Final = 5  # handed to a device, which has yet to complete it
RETIRED: Final = 6  # out of the order: its successors may go

# What a node runs.
USER: Final = 0  # a user's function: it may block, and may issue work of its own
KERNEL: Final = 1  # one of our ops: it always ends
TINY: Final = 2  # one of our ops that costs less than waking a thread
FETCH: Final = 3  # hands a value to one waiter: it jumps the queue and belongs to no scope
COLLECTIVE: Final = 4  # other processes count on it, so it cannot be cancelled

NO_ROOT: Final = -1  # the `root` of background work, which no drain waits for


class Node:
    __slots__ = (
        "absorbed",
        "args",
        "awaits",
        "batch_size",
        "callsite",
        "cancelling",
        "claimed",
        "context",
        "departed",
        "done",
        "failure",
        "function",
        "inputs",
        "is_coroutine",
        "kind",
        "name",
        "nest",
        "number",
        "on_wait",
        "owner",
        "parent",
        "predecessors",
        "priority",
        "queue",
        "reads",
        "result",
        "root",
        "state",
        "stop",
        "successors",
        "task",
        "value",
        "waiters",
        "writes",
    )

    def __init__(
        self,
        kind: int,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        reads: tuple[Record, ...],
        writes: tuple[Record, ...],
        queue: RunQueue,
        callsite: list[Any],
    ) -> None:
        self.kind = kind
        self.name = name
        self.function = function  # None once there is nothing left to call
        self.args = args
        self.is_coroutine = False
        self.context: Any = None
        self.reads = reads
        self.writes = writes  # one not also in `reads` is overwritten whole, clearing its failure
        self.inputs: tuple[Node, ...] = ()  # whose results it needs
        self.queue = queue
        self.priority = 0.0  # among ready nodes, lower goes first
        self.callsite = callsite
        self.batch_size = 0  # for traces: the requests that it serves, if it is a batch or a step
        self.owner: Owner | None = None
        self.parent: Node | None = None  # the node whose code issued it

        self.state = NEW
        self.claimed = False  # whether its issuer runs it, and no worker
        self.number = 0  # in the order of issue
        self.root = 0  # the number of its outermost ancestor
        self.predecessors: set[Node] | None = None
        self.successors: list[Node] | None = None
        self.departed = 0  # successors that were cancelled and have retired, yet are still listed
        self.absorbed = False  # whether a running op may have fused this one into itself
        self.nest: Nest | None = None

        self.task: Any = None  # the asyncio task of a coroutine
        self.stop: Callable[[], object] | None = None  # cancels the task or future behind it
        self.awaits: Node | None = None  # what its coroutine is waiting for
        self.cancelling = False

        self.done = False
        self.value: Any = None
        self.result: Record | None = None  # counts a large `value` towards back-pressure
        self.failure: Failure | None = None
        self.waiters: dict[Callable[[], object], None] | None = None
        self.on_wait: Callable[[bool], object] | None = None

    def follow(self, earlier: Node) -> None:
        """Wait for `earlier` too."""
        if self.predecessors is None:
            self.predecessors = {earlier}
        elif earlier in self.predecessors:
            return
        else:
            self.predecessors.add(earlier)
        if earlier.successors is None:
            earlier.successors = [self]
        else:
            earlier.successors.append(self)

    def note_departure(self) -> None:
        """A successor has retired first. They are removed in bulk, to keep the cost linear."""
        self.departed += 1
        if self.successors is not None and 2 * self.departed >= len(self.successors):
            self.successors = [each for each in self.successors if each.state != RETIRED] or None
            self.departed = 0

    def drop_call(self) -> None:
        """Let go of its function and arguments, which may keep much alive."""
        self.function, self.args = None, ()

    def has_nested_work(self) -> bool:
        return self.nest is not None and len(self.nest.children) > 0


def unretired(ancestor: Node | None) -> Node | None:
    """`ancestor`, or the nearest of its own that is still in the order."""
    while ancestor is not None and ancestor.state == RETIRED:
        ancestor = ancestor.parent
    return ancestor
