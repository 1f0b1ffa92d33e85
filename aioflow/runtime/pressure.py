"""Back-pressure: issuers wait for a long queue to shrink, but only while it is shrinking.

The work in the queue may be waiting for the very code that is being held up. So a wait that sees no
progress ends and moves the marks out; only at the hard cap does it become an error.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from aioflow.runtime import origin, scheduler, threads, waiting
from aioflow.runtime.context import this_thread
from aioflow.runtime.errors import BackPressureWarning, Overloaded
from aioflow.runtime.ledger import change, ledger, locked
from aioflow.runtime.states import TINY, USER
from aioflow.runtime.wakeups import ThreadWakeup

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.lane import Lane

# How far past the high-water marks an event loop may issue before it is blocked.
_LOOP_COUNT_SLACK = 16
_LOOP_BYTES_SLACK = 4
# How long a wait below the hard cap lasts without progress: at first, and once the queue has been
# found stuck or if the wait blocks an event loop.
_PATIENCE = 1.0
_BRIEF_PATIENCE = 0.02

_SHORT_BURST = 112  # instructions that fit between two runs of the garbage collector
_LONG_BURST = 1024  # while the streams are slow or stuck, and handing over is no use
_LONGEST_HANDOVER = 0.001

_burst = _SHORT_BURST
_refused_at: tuple[int, int] | None = None  # the queue's size at the last `Overloaded`


def over_mark() -> bool:
    return len(ledger.pending) >= ledger.count_mark or ledger.held_bytes > ledger.bytes_mark


async def throttle() -> None:
    """Wait, without blocking the loop, until a queue above its high-water mark is half that size.

    Returns at once below the mark, and after a second if the queue is not draining. Cancelling it
    cancels no work.
    """
    if not ledger.started or not over_mark():
        return
    loop, relieved = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(relieved.set)

    with _subscription(wake):
        for patience in _while_draining(_BRIEF_PATIENCE if _known_stuck() else _PATIENCE):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await relieved.wait()
                return
    change(_move_marks_out)


def let_streams_catch_up(newest: Instruction[Any]) -> None:
    """Called every so often in a burst, to hand the GIL to streams that are waiting for it.

    They would get it only after 5 ms. By then the backlog has left the cache and been walked by the
    garbage collector, which adds about an eighth to the cost of each instruction.
    """
    global _burst
    before = len(ledger.pending)
    if before > _SHORT_BURST // 2 and ledger.awake and this_thread.worker is None:
        if newest._kind == TINY and not this_thread.polling and _on_tiny_op(newest._lane):
            waiting.sleep_until_done(newest, _LONGEST_HANDOVER)
        else:
            time.sleep(0)  # which may end before a thread has woken
        caught_up = 2 * len(ledger.pending) < before
        _burst = _SHORT_BURST if caught_up else min(2 * _burst, _LONG_BURST)
    else:
        _burst = _SHORT_BURST
    ledger.next_pause = ledger.issued + _burst


def _on_tiny_op(lane: Lane) -> bool:
    doing = [worker.current or worker.successor for worker in lane.workers]
    return any(each is not None and each._kind == TINY for each in doing)


def admit() -> None:
    """Hold up an issuer that found the queue above a mark, or refuse it at the hard cap."""
    global _refused_at
    options = ledger.options
    count, held = _size()
    capped = count >= options.max_pending or held > options.max_pending_bytes
    worker = this_thread.worker
    in_function = worker is not None and worker.current is not None
    on_loop = not in_function and asyncio._get_running_loop() is not None
    if on_loop and not capped:
        count_slack = (_LOOP_COUNT_SLACK - 1) * options.high_water
        bytes_slack = (_LOOP_BYTES_SLACK - 1) * options.high_water_bytes
        if count < ledger.count_mark + count_slack and held <= ledger.bytes_mark + bytes_slack:
            return
    if capped:
        patience = 0.0 if _refused_at == (count, held) else options.stall_timeout
    else:
        patience = _BRIEF_PATIENCE if on_loop or _known_stuck() else _PATIENCE
    wakeup = ThreadWakeup()
    with _subscription(wakeup), waiting.off_duty():
        relieved = any(wakeup.wait(seconds) for seconds in _while_draining(patience))
    if not relieved:
        change(_move_marks_out)
        count, held = _size()
        if count >= options.max_pending or held > options.max_pending_bytes:
            _refused_at = count, held
            raise _overloaded(count, held)
    elif on_loop:
        _warn_once()


@contextlib.contextmanager
def _subscription(wake: Callable[[], object]) -> Iterator[None]:
    def subscribe() -> None:
        ledger.relief_waiters.append(wake)
        ledger.pressed = True
        scheduler.relieve()
        for launcher in threads.launchers():
            launcher.hurry()

    def unsubscribe() -> None:
        ledger.relief_waiters = [each for each in ledger.relief_waiters if each is not wake]

    try:
        change(subscribe)
        yield
    finally:
        locked(unsubscribe)


def _while_draining(patience: float) -> Iterator[float]:
    """Yields how long to wait, again and again while each wait sees the queue shrink."""
    patience = min(patience, ledger.options.stall_timeout)
    least_count, least_held = _size()
    while True:
        yield patience
        count, held = _size()
        if count >= least_count and held >= least_held and not _kernel_running():
            return
        least_count, least_held = min(count, least_count), min(held, least_held)


def _kernel_running() -> bool:
    """Our own ops and a device's kernels always end, however long they take."""
    others = [worker.current for worker in list(ledger.awake) if worker is not this_thread.worker]
    on_device = any(launcher.in_flight for launcher in threads.launchers())
    return on_device or any(each is not None and each._kind != USER for each in others)


def _size() -> tuple[int, int]:
    return len(ledger.pending), ledger.held_bytes


def _known_stuck() -> bool:
    options = ledger.options
    return ledger.count_mark > options.high_water or ledger.bytes_mark > options.high_water_bytes


def _move_marks_out() -> None:
    options = ledger.options
    if ledger.pressed:  # else the queue has just drained
        count, held = _size()
        ledger.count_mark = min(count + options.high_water, options.max_pending)
        ledger.bytes_mark = min(held + options.high_water_bytes, options.max_pending_bytes)


def _overloaded(count: int, held: int) -> Overloaded:
    options = ledger.options
    oldest = locked(lambda: next(iter(ledger.pending), None))
    culprit = f"{oldest.name}, issued at {origin.format_line(oldest._origin)}" if oldest else "gone"
    return Overloaded(
        f"{count:,} instructions holding {held:,} bytes are queued and not draining (max_pending "
        f"is {options.max_pending:,}, max_pending_bytes {options.max_pending_bytes:,}); "
        f"the oldest is {culprit}"
    )


def _warn_once() -> None:
    if ledger.warned_of_pressure:
        return
    ledger.warned_of_pressure = True
    message = (
        "this event loop issued far more work than the streams can take and was blocked until they "
        "caught up; put `await af.throttle()` in the loop that issues it"
    )
    if ledger.shutting_down:  # `warnings.warn` inspects frames
        print(f"aioflow: {message}", file=sys.stderr)
        return
    level, frame = 1, sys._getframe()
    while origin.is_ours(frame.f_code) and frame.f_back is not None:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, BackPressureWarning, stacklevel=level)
