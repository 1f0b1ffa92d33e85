"""The session's shared state, and the one lock that guards it.

Three rules keep that lock safe against finalizers and Ctrl-C, which strike between any two calls:

- Nothing waits, starts a thread or wakes one under it. Such steps go into `effects`, and whoever
  releases the lock runs them with `flush`.
- Code that finds its own thread inside the lock is a finalizer or a signal handler. It leaves the
  half-changed state alone and queues its change as an effect.
- Changes and effects can be repeated without harm, so an interrupted one is simply run again.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from aioflow.runtime import options

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.worker import Worker

    # Told of an instruction that has run, its failure, its worker (not a coroutine's), its times.
    Tracer = Callable[[Instruction[Any], Failure | None, Worker | None, float, float], None]

Result = TypeVar("Result")

lock = threading.RLock()
holding_lock: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
effects: deque[Callable[[], object]] = deque()


class Ledger:
    """Written under `lock`. A lone attribute may be read without it."""

    options: options.Options

    def __init__(self) -> None:
        self.configured: dict[str, Any] = {}
        self.started = False
        self.drives_devices = False  # whether any instruction has ever had a launcher
        self.stack_steps = range(0)  # one for each frame to record
        self.clear()

    def clear(self) -> None:
        """Forget all work and threads, as a forked child must."""
        self.pending: dict[Instruction[Any], None] = {}
        self.deferred: deque[Instruction[Any]] = deque()  # issued from inside the lock
        self.unseen: dict[Failure, None] = {}
        self.workers: dict[int, Worker] = {}  # by stream slot, until the thread ends
        self.awake: set[Worker] = set()
        self.coroutines: dict[Instruction[Any], float] = {}  # when each began; needs no lock
        self.issued = 0
        self.next_pause = 0  # the issuer of this number, or a later one, lets the streams in
        self.resets = 0
        self.answered_for = 0  # drains leave failures of work up to this number to a test runner
        self.held_bytes = 0  # kept alive by pending work alone
        self.count_mark = 0  # above either mark, issuing consults `pressure`
        self.bytes_mark = 0
        self.low_water = 0
        self.low_water_bytes = 0
        self.pressed = False
        self.relief_waiters: list[Callable[[], object]] = []
        self.warned_of_pressure = False
        self.shutting_down = False
        self.closed = False

    def start(self) -> None:
        if not self.started:
            self.configure({})

    def configure(self, values: dict[str, Any]) -> None:
        with lock:
            configured = self.configured | values
            self.options = options.resolve(configured)
            self.configured = configured
            self.stack_steps = range(0 if self.shutting_down else self.options.stack_depth)
            self.restore_marks()
            self.next_pause = 0
            effects.extend(hooks.configured)
            self.started = True
        flush()

    def restore_marks(self) -> None:
        self.count_mark = min(self.options.high_water, self.options.max_pending)
        self.bytes_mark = min(self.options.high_water_bytes, self.options.max_pending_bytes)
        self.low_water, self.low_water_bytes = self.count_mark // 2, self.bytes_mark // 2


@dataclasses.dataclass
class Hooks:
    """How the layers above take part in the session's life. They add to these when imported."""

    release_memory: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    forked: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    configured: list[Callable[[], None]] = dataclasses.field(default_factory=list)  # and started
    # Speculative work is given up for a reset and as exit begins, and for good at its end.
    pause_speculation: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_speculation: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_graphs: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_communicators: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    closed: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # For `aioflow inspect`, by kind: a flat record with a "name" for each batcher or the like.
    activities: dict[str, Callable[[], list[dict[str, Any]]]] = dataclasses.field(
        default_factory=dict
    )
    tracer: Tracer | None = None
    device_tracer: Callable[[Instruction[Any], float, float], None] | None = None
    share_cores: Callable[[], None] = lambda: None  # the number of busy streams has changed
    find_device: Callable[[Any], Any] = lambda name: name


ledger = Ledger()
hooks = Hooks()


def flush() -> None:
    """Run the queued effects. Call it after every release of the lock: a finalizer may add some."""
    if holding_lock():
        return  # the code that was interrupted will
    effect = None
    try:
        while effects:
            try:
                # No call between the two lines, so an interrupt cannot lose the effect.
                effect = effects[0]
                del effects[0]
            except IndexError:
                return
            effect()
            effect = None
    except BaseException:
        if effect is not None:
            effect()
        flush()
        raise


def _take_back_lock() -> None:
    """The interpreter's end freezes daemon threads wherever they are, even inside the lock."""
    if sys.is_finalizing() and not holding_lock():
        lock._at_fork_reinit()  # type: ignore[attr-defined]


def locked(action: Callable[[], Result]) -> Result:
    """Call `action` under the lock. For what is safe at any moment, such as taking a snapshot."""
    if ledger.closed:
        _take_back_lock()
    try:
        with lock:
            return action()
    finally:
        if effects:
            flush()


def change(apply: Callable[..., object], *args: object) -> None:
    """Call `apply(*args)` under the lock, whole even if interrupted, then run its effects."""
    if holding_lock():
        effects.append(partial(change, apply, *args))
        return
    if ledger.closed:
        _take_back_lock()
    try:
        with lock:
            try:
                apply(*args)
            except BaseException:
                apply(*args)
                raise
        flush()
    except BaseException:  # not `finally`, whose own call an interrupt could pre-empt
        flush()
        raise
