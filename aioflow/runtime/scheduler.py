"""The order of work: what waits for what, and what is released when something ends.

No threads and no I/O here. Every function is called under the ledger's lock, and those that user
threads reach can be repeated after an interrupt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aioflow.runtime import edges, nesting
from aioflow.runtime.context import SPENT
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import effects, ledger
from aioflow.runtime.states import (
    COLLECTIVE,
    FETCH,
    FINISHED,
    LAUNCHED,
    LINKING,
    NEW,
    READY,
    RETIRED,
    RUNNING,
    WAITING,
)

if TYPE_CHECKING:
    import asyncio

    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.lane import Lane
    from aioflow.runtime.launcher import Launcher
    from aioflow.runtime.resource import Record
    from aioflow.runtime.worker import Worker

_retiring: list[Instruction[Any]] = []  # a stack, not recursion: cancelled chains are long


def link(new: Instruction[Any]) -> None:
    """Give `new` its place in the order. If this raises of its own accord, nothing has changed."""
    lane, reads, writes = new._lane, new._reads, new._writes
    if new._parent is not None:
        reads, writes = nesting.place(new)
    if new._state == NEW:
        inputs = new._inputs
        if reads or writes or len(inputs) > 1:
            new._predecessors = _conflicts(reads, writes, inputs)
        elif inputs:
            new._predecessors = inputs[0] if inputs[0]._state != RETIRED else None
        if new._nest is not None:
            nesting.refuse_cycle(new)
        if not lane.workers:
            lane.add_worker()
        # No call from here to the new state, so an interrupt cannot count it twice.
        ledger.issued = new._number = ledger.issued + 1
        new._root = new._root or new._number
        ledger.pending[new] = None
        lane.pending += 1
        new._state = LINKING
    before = new._predecessors
    if new._state == LINKING:
        if before is None:
            pass
        elif isinstance(before, set):
            for earlier in before:
                edges.add_successor(earlier, new)
        elif before._successors is None:
            before._successors = new
        else:
            edges.add_successor(before, new)
        if reads or writes:
            _enter_records(new, reads, writes)
        if new._scope is not None:
            new._scope._adopt(new)
        new._state = WAITING
    if new._cancelling:
        cancel(new)
    elif before is None:
        new._state = READY
        lane.push(new, None)
    elif ledger.drives_devices or new._kind == FETCH:
        _look_at_predecessors(new)


def link_behind_input(new: Instruction[Any]) -> None:
    """`link` for one input and nothing declared, in a third of the time if that is all there is."""
    before, lane = new._inputs[0], new._lane
    if (
        before._state > RUNNING
        or before._successors is not None
        or new._parent is not None
        or new._scope is not None
        or not lane.workers
    ):
        link(new)
        return
    ledger.issued = new._number = new._root = ledger.issued + 1
    ledger.pending[new] = None
    lane.pending += 1
    new._predecessors = before
    before._successors = new
    new._state = WAITING


def _look_at_predecessors(new: Instruction[Any]) -> None:
    for earlier in edges.predecessors(new):
        if new._kind == FETCH and earlier._failure is not None:
            _fail_fetches(earlier, earlier._failure)
        elif earlier._state == LAUNCHED and not _can_follow(new, earlier):
            hurry(earlier)
    _follow_launches(new, None)


def _conflicts(
    reads: Sequence[Record], writes: Sequence[Record], inputs: Sequence[Instruction[Any]]
) -> Instruction[Any] | set[Instruction[Any]] | None:
    """Readers wait for the last writer; a writer also for the readers since."""
    if not inputs:
        sole = None
        for record in reads:
            if record.writer is not None:
                if sole is not None and sole is not record.writer:
                    break
                sole = record.writer
        else:
            for record in writes:
                if record.readers or (record.writer is not None and record.writer is not sole):
                    break
            else:
                return sole  # the usual case, with no set made
    before = set()
    for record in reads:
        if record.writer is not None:
            before.add(record.writer)
    for record in writes:
        if record.writer is not None:
            before.add(record.writer)
        if record.readers:
            before |= record.readers
    if inputs:
        before.update([source for source in inputs if source._state != RETIRED])
    return before.pop() if len(before) == 1 else before or None


def _enter_records(
    new: Instruction[Any], reads: Sequence[Record], writes: Sequence[Record]
) -> None:
    for record in reads:
        if record.readers is None:
            record.readers = {new}
        else:
            record.readers.add(new)
        if record.weight is not None:
            record.recount()
    for record in writes:
        record.writer = new
        record.readers = None
    if new._nest is not None:
        nesting.hold_ancestors(new)


def finish(
    ran: Instruction[Any], value: Any, failure: Failure | None, worker: Worker | None
) -> None:
    """Record the outcome. A `worker` given here will look for work next, so it needs no waking."""
    ran._value = value
    ran._failure = failure
    ran._done = True
    ran._state = FINISHED
    if ran._nest is None or not ran._nest.children:
        _retire(ran, worker)
        if _retiring:
            _retire_released(worker)
    if ran._waiters is not None:
        settle(ran, failure)


def launch(
    ran: Instruction[Any], value: Any, failure: Failure | None, worker: Worker | None
) -> None:
    """`finish` for a device's stream: `complete` follows, once the device has caught up."""
    launcher = ran._lane.launcher
    assert launcher is not None
    ran._value = value
    ran._state = LAUNCHED
    launcher.launches += 1
    launcher.in_flight[ran] = launcher.launches
    if failure is not None:  # it stays in flight, for what it launched before it failed
        ran._failure = failure
        _spoil(ran, failure)
    awaited = ran._waiters is not None or ledger.pressed
    for later in edges.successors(ran):
        _follow_launches(later, worker)
        awaited = awaited or not _can_follow(later, ran)
    if awaited:
        launcher.hurry(ran)
    launcher.launched(ran)


def complete(launcher: Launcher, through: int, fault: Failure | None = None) -> None:
    """Retire the first `through` launches, which the device has completed or lost to `fault`."""
    for ran, number in list(launcher.in_flight.items()):
        if number > through:
            break
        del launcher.in_flight[ran]
        if fault is not None:
            _spoil(ran, fault)
        settle(ran, ran._failure or fault)
        if ran._nest is not None and ran._nest.children:
            ran._state = FINISHED
        else:
            _retire(ran, None)
            _retire_released(None)


def hurry(launched: Instruction[Any]) -> None:
    if (launcher := launched._lane.launcher) is not None:
        launcher.hurry(launched)


def _can_follow(later: Instruction[Any], earlier: Instruction[Any]) -> bool:
    """Whether the device can order the two, so that `later` need not await completion."""
    return (
        earlier._state == LAUNCHED
        and later._lane.follows_launches
        and not (earlier._nest is not None and earlier._nest.children)
    )


def _follow_launches(later: Instruction[Any], worker: Worker | None) -> None:
    if later._state == WAITING and later._lane.follows_launches:
        for earlier in edges.predecessors(later):
            if not _can_follow(later, earlier):
                return
        later._state = READY
        later._lane.push(later, worker)


def move(unstarted: Instruction[Any], lane: Lane) -> None:
    """Have another lane run it."""
    unstarted._lane.pending -= 1
    unstarted._lane = lane
    lane.pending += 1
    if unstarted._state == READY:
        lane.push(unstarted, None)


def cancel(target: Instruction[Any]) -> None:
    if target._kind == COLLECTIVE:  # its scope hands it to the session instead
        if target._scope is not None:
            target._scope._pending.pop(target, None)
        target._scope = None
        return
    if target._state == RUNNING:
        if not target._cancelling and target._task is not None:
            effects.append(partial(_cancel_task, target._task))
    elif target._state >= WAITING:
        abort(target, Failure(target, None))
    target._cancelling = True


def abort(target: Instruction[Any], failure: Failure) -> None:
    """End an instruction that has not started. It keeps its place until its predecessors go."""
    if target._state < RUNNING:
        target._failure = failure
        target._state = FINISHED
    if target._state == FINISHED and target._failure is not None:
        settle(target, target._failure)
        target._function, target._args, target._context = tuple, (), SPENT
        if target._predecessors is None and not (target._nest and target._nest.children):
            _retiring.append(target)
        else:
            _fail_fetches(target, target._failure)
    _retire_released(None)


def settle(ended: Instruction[Any], failure: Failure | None) -> None:
    """Publish the outcome and wake those who wait for it."""
    ended._failure = failure
    ended._done = True
    if ended._waiters is not None:
        effects.extend(ended._waiters)
        ended._waiters = None


def _fail_fetches(writer: Instruction[Any], failure: Failure) -> None:
    """Whoever awaits what `writer` should have written need not wait for its predecessors."""
    for later in edges.successors(writer):
        if later._kind == FETCH and later._state == WAITING and later._reads[0] in writer._writes:
            later._failure = failure
            later._state = FINISHED
            settle(later, failure)
            _fail_fetches(later, failure)  # from a device, a fetch has two steps


def _retire_released(worker: Worker | None) -> None:
    while _retiring:
        index = len(_retiring) - 1
        if _retiring[index]._state != RETIRED:
            _retire(_retiring[index], worker)
        del _retiring[index]


def _retire(old: Instruction[Any], worker: Worker | None) -> None:
    """Take `old` out of the order and release its successors."""
    if old._reads or old._writes:
        _leave_records(old)
    after = old._successors
    if after is not None:
        for later in after if isinstance(after, list) else (after,):
            before = later._predecessors
            if isinstance(before, set):
                before.discard(old)
                if before:
                    if later._lane.follows_launches:
                        _follow_launches(later, worker)
                    continue
            later._predecessors = None
            if later._state <= READY:
                later._state = READY
                later._lane.push(later, worker)
            elif later._state == FINISHED and not (later._nest and later._nest.children):
                _retiring.append(later)
    lane = old._lane
    if old in ledger.pending:  # no call in this block, so an interrupt cannot count it twice
        del ledger.pending[old]
        lane.pending -= 1
    if lane.closing:
        lane.dismiss_if_unused()
    if ledger.pressed and len(ledger.pending) <= ledger.low_water:
        relieve()
    if old._scope is not None:
        old._scope._pending.pop(old, None)
    if old._parent is not None:
        old._parent = nesting.unretired(old._parent)
    old._state = RETIRED
    old._reads = old._writes = old._inputs = ()
    old._successors = old._predecessors = old._nest = old._scope = None


def _spoil(failed: Instruction[Any], failure: Failure) -> None:
    for record in failed._writes:
        if record.spoilable:
            record.failure = failure


def _leave_records(old: Instruction[Any]) -> None:
    reads, writes = old._reads, old._writes
    if old._failure is not None and old._state != LAUNCHED:  # a launch has spoilt them already
        _spoil(old, old._failure)
    if old._nest is not None:
        reads, writes = nesting.leave(old, _retiring)
    for record in writes:
        if record.writer is old:
            record.writer = None
        if record.weight is not None:
            record.recount()
    for record in reads:
        if record.readers:
            record.readers.discard(old)
        if record.weight is not None:
            record.recount()


def relieve() -> None:
    """Let throttled issuers go on, if the queue is down to its low-water marks."""
    if len(ledger.pending) <= ledger.low_water and ledger.held_bytes <= ledger.low_water_bytes:
        effects.extend(ledger.relief_waiters)
        ledger.relief_waiters = []
        ledger.restore_marks()
        ledger.pressed = False


def _cancel_task(task: asyncio.Task[Any]) -> None:
    with contextlib.suppress(RuntimeError):  # its loop has closed, so it has ended
        task.get_loop().call_soon_threadsafe(task.cancel)
