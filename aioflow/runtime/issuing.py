"""The door into the queue: admission, back-pressure, then a place in the order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aioflow.runtime import nesting, pressure, scheduler, threads, waiting
from aioflow.runtime.errors import AioflowError, ClosedError, DeadlockError, ThreadLimitError
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import change, effects, flush, holding_lock, ledger, lock
from aioflow.runtime.scheduler import link
from aioflow.runtime.states import COLLECTIVE, FETCH, NEW, RETIRED

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction


def issue(new: Instruction[Any], place: Callable[[Instruction[Any]], None] = link) -> None:
    """Queue `new`. After an interrupt it is either wholly issued or not at all."""
    if (
        len(ledger.pending) >= ledger.count_mark
        or ledger.held_bytes > ledger.bytes_mark
        or ledger.closed
        or holding_lock()
    ) and not _admit(new):
        return
    try:
        with lock:
            if ledger.deferred or ledger.closed:
                _catch_up(new)
            try:
                place(new)
            except BaseException:
                if new._state != NEW:
                    link(new)
                raise
        if effects:
            flush()
    except ThreadLimitError:
        if not threads.reclaim():
            raise
        issue(new)
    except BaseException:
        flush()
        raise
    if new._number >= ledger.next_pause:
        _pause(new)


def _pause(new: Instruction[Any]) -> None:
    if not ledger.options.blocking:
        pressure.let_streams_catch_up(new)
    elif new._kind not in (FETCH, COLLECTIVE):  # a collective may need what is issued next
        with contextlib.suppress(DeadlockError):  # nested work that has to wait for its issuer
            waiting.block(new, None)


def _admit(new: Instruction[Any]) -> bool:
    """Deal with all that is unusual; False if `new` has been put aside."""
    if ledger.closed:  # checked before taking the lock, which a frozen daemon thread may hold
        _refuse_unless_nested(new)
    if holding_lock():
        ledger.deferred.append(new)
        effects.append(_flush_deferred)
        return False
    if not ledger.started:  # the marks are zero until then
        ledger.start()
    elif new._kind != FETCH and pressure.over_mark():
        pressure.admit()
    return True


def _catch_up(new: Instruction[Any]) -> None:
    _link_deferred()
    if ledger.closed:
        _refuse_unless_nested(new)


def _refuse_unless_nested(new: Instruction[Any]) -> None:
    if nesting.unretired(new._parent) is None:
        raise ClosedError(
            f"{new.name} was issued after the session closed at exit; issue it earlier, "
            "for instance from an atexit handler registered after `import aioflow`"
        )


def _flush_deferred() -> None:
    change(_link_deferred)


def _link_deferred() -> None:
    """Order the work that finalizers issued inside the lock. Nobody is left to raise a refusal."""
    while ledger.deferred:
        new = ledger.deferred[0]
        try:
            link(new)
        except AioflowError as refusal:
            failure = Failure(new, refusal)
            failure.record_unseen()
            for record in new._writes:
                if record.spoilable:
                    record.failure = failure
            new._state = RETIRED
            scheduler.settle(new, failure)
        del ledger.deferred[0]
