"""Back-pressure: issuers wait for a long queue to shrink, but only while it is shrinking.

The work in the queue may be waiting for the very code that is being held up. So a wait that sees no
progress ends and raises the high-water marks until the queue drains. Only at the hard cap
(`max_pending`, `max_pending_bytes`) does it become an error.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator

from aioflow._platform import is_ours, running_loop, stack_outwards
from aioflow.runtime import waiting
from aioflow.runtime.callsite import format_line
from aioflow.runtime.context import this_thread
from aioflow.runtime.core.node import COLLECTIVE, FETCH, TINY, USER, Node
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.errors import BackPressureWarning, DeadlockError, Overloaded
from aioflow.runtime.execution import standstill
from aioflow.runtime.execution.wakeups import ThreadWakeup
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.operations import pending_nodes
from aioflow.runtime.session_state import (
    change,
    get_options,
    locked,
    restore_marks,
    scheduler,
    state,
)

# How far past the high-water marks an event loop may issue before it is blocked.
_LOOP_COUNT_SLACK = 16
_LOOP_BYTES_SLACK = 4
# How long a wait below the hard cap lasts without progress: at first, and once the queue has been
# found stuck or if the wait blocks an event loop.
_TIMEOUT = 1.0
_BRIEF_TIMEOUT = 0.02

# A burst is the number of issues between two offers of the GIL to the streams.
_SHORT_BURST = 64  # instructions that fit between two runs of the garbage collector
_LONG_BURST = 1024  # while the streams are slow or stuck, and offering it is no use
_LONGEST_HANDOVER = 0.001

# Any thread writes these, without the lock: a lost update changes only a pause or a warning.
_burst = _SHORT_BURST
_warned = False
_refused_at: tuple[int, int] | None = None  # the queue's size at the last `Overloaded`


def _over_mark() -> bool:
    return len(scheduler.pending) >= state.count_mark or scheduler.held_bytes > state.bytes_mark


async def throttle() -> None:
    """Wait, without blocking the loop, until a queue above its high-water mark is half that size.

    Returns at once below the mark, and after a second if the queue is not draining. Cancelling it
    cancels no work.

    The bytes are those of dropped tensors, and of large arguments and results that queued work is
    to receive: arrays and bytes and, in results, also tensors, pictures, data frames and
    dataclasses of these. One result counts as at most half the mark, and those whose largest array
    is the same count once. Work that is held back for a consumer that stands still for a second is
    let go, a little at a time. Coroutines that have started are not held back.
    """
    if not state.started or not _over_mark():
        return
    loop, relieved = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(relieved.set)

    with _subscription(wake):
        for timeout in _while_draining(_BRIEF_TIMEOUT if _known_stuck() else _TIMEOUT):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await relieved.wait()
                return
    change(_raise_marks)


def pause_issuer(newest: Node) -> None:
    """Called every so often in a burst, and after every issue with the `blocking` option."""
    if not state.options.blocking:
        _let_streams_catch_up(newest)
    elif newest.kind not in (FETCH, COLLECTIVE):  # a collective may need what is issued next
        with contextlib.suppress(DeadlockError):  # nested work that has to wait for its issuer
            waiting.block(newest, None)


def _let_streams_catch_up(newest: Node) -> None:
    """Hand the GIL to streams that are waiting for it.

    They would get it only after 5 ms. By then the backlog has left the cache and been walked by the
    garbage collector, which adds about an eighth to the cost of each instruction.
    """
    global _burst
    before = len(scheduler.pending)
    if before > _SHORT_BURST // 2 and scheduler.pool.awake and this_thread.worker is None:
        if newest.kind == TINY and not this_thread.polling and _on_tiny_op(newest.queue):
            waiting.sleep_until_done(newest, _LONGEST_HANDOVER)
        else:
            time.sleep(0)  # which may end before a thread has woken
        caught_up = 2 * len(scheduler.pending) < before
        _burst = _SHORT_BURST if caught_up else min(2 * _burst, _LONG_BURST)
    else:
        _burst = _SHORT_BURST
    state.next_pause = scheduler.issued + _burst


def _on_tiny_op(queue: RunQueue) -> bool:
    doing = [worker.current or worker.successor for worker in queue.workers]
    return any(each is not None and each.kind == TINY for each in doing)


def admit() -> None:
    """Hold up an issuer that found the queue above a mark, or refuse it at the hard cap."""
    global _refused_at
    options = state.options
    count, held = _size()
    capped = count >= options.max_pending or held > options.max_pending_bytes
    worker = this_thread.worker
    in_function = worker is not None and worker.current is not None
    on_loop = not in_function and running_loop() is not None
    if on_loop and not capped:
        count_slack = (_LOOP_COUNT_SLACK - 1) * options.high_water
        bytes_slack = (_LOOP_BYTES_SLACK - 1) * options.high_water_bytes
        if count < state.count_mark + count_slack and held <= state.bytes_mark + bytes_slack:
            return
    if capped:
        timeout = 0.0 if _refused_at == (count, held) else options.stall_timeout
    else:
        timeout = _BRIEF_TIMEOUT if on_loop or _known_stuck() else _TIMEOUT
    wakeup = ThreadWakeup()
    with _subscription(wakeup), waiting.blocking_section():
        relieved = any(wakeup.wait(seconds) for seconds in _while_draining(timeout))
    if not relieved:
        change(_raise_marks)
        count, held = _size()
        if count >= options.max_pending or held > options.max_pending_bytes:
            _refused_at = count, held
            raise _overloaded(count, held)
    elif on_loop:
        _warn_once()


@contextlib.contextmanager
def _subscription(wake: Callable[[], object]) -> Iterator[None]:
    def subscribe() -> None:
        scheduler.relief_waiters[_reset_marks] = scheduler.relief_waiters[wake] = None
        scheduler.relieve()
        for launcher in scheduler.pool.launchers():
            launcher.hurry()

    try:
        change(subscribe)
        yield
    finally:
        locked(lambda: scheduler.relief_waiters.pop(wake, None))


def _reset_marks() -> None:
    """Undo `_raise_marks`. It stays subscribed after a wait gives up, until the queue drains."""
    change(restore_marks)


def _while_draining(timeout: float) -> Iterator[float]:
    """Yields how long to wait, again and again while each wait sees the queue shrink."""
    timeout = min(timeout, state.options.stall_timeout)
    least_count, least_held = _size()
    while True:
        yield timeout
        count, held = _size()
        if count >= least_count and held >= least_held and not _kernel_running():
            return
        least_count, least_held = min(count, least_count), min(held, least_held)


def _kernel_running() -> bool:
    """Our own ops and a device's kernels always end, however long they take."""
    workers = list(scheduler.pool.workers.values())
    others = [worker.current for worker in workers if worker is not this_thread.worker]
    on_device = any(launcher.in_flight for launcher in scheduler.pool.launchers())
    return on_device or any(each is not None and each.kind != USER for each in others)


def _size() -> tuple[int, int]:
    return len(scheduler.pending), scheduler.held_bytes


def _known_stuck() -> bool:
    options = get_options()
    return state.count_mark > options.high_water or state.bytes_mark > options.high_water_bytes


def _raise_marks() -> None:
    options = state.options
    if scheduler.relief_waiters:  # else the queue has just drained
        count, held = _size()
        state.count_mark = min(count + options.high_water, options.max_pending)
        state.bytes_mark = min(held + options.high_water_bytes, options.max_pending_bytes)


def _overloaded(count: int, held: int) -> Overloaded:
    options = state.options
    oldest = [f"{each.name}, issued at {format_line(each.callsite)}" for each in pending_nodes(1)]
    return Overloaded(
        f"{count:,} instructions holding {held:,} bytes are queued and not draining (max_pending "
        f"is {options.max_pending:,}, max_pending_bytes {options.max_pending_bytes:,}); "
        f"the oldest is {oldest[0] if oldest else 'gone'}"
    )


def _warn_once() -> None:
    global _warned
    if _warned:
        return
    _warned = True
    message = (
        "this event loop issued far more work than the streams can take and was blocked until they "
        "caught up; put `await af.throttle()` in the loop that issues it"
    )
    if state.shutting_down:  # `warnings.warn` inspects frames
        print(f"aioflow: {message}", file=sys.stderr)
        return
    ours = itertools.takewhile(lambda frame: is_ours(frame.f_code), stack_outwards())
    warnings.warn(message, BackPressureWarning, stacklevel=len(list(ours)) + 1)


def _forget_parent() -> None:
    global _warned
    _warned = False


hooks.forked.append(_forget_parent)
scheduler.pool.held.on_change = standstill.on_change
