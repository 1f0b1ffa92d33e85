"""One thing that went wrong, shared by the instruction that failed and all that it spoilt."""

from __future__ import annotations

import asyncio
import sys
import traceback
from collections import Counter
from typing import TYPE_CHECKING, Any, Final

from aioflow._platform import is_ours
from aioflow.runtime.callsite import format_line, format_stack, locate
from aioflow.runtime.core.node import USER, Node
from aioflow.runtime.errors import InstructionCancelled, InstructionError, add_note

if TYPE_CHECKING:
    from aioflow.runtime.core.ownership import Owner
    from aioflow.runtime.core.scheduler import Scheduler

# Raised in an awaiting task, these would end it silently or be mistaken for its result.
_CANNOT_CROSS_AWAIT: Any = StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError
_FULL_REPORTS: Final = 10


class Failure:
    """An exception, or with `error=None` a cancellation. A device's fault has no one `node`."""

    def __init__(self, scheduler: Scheduler, node: Node | None, error: Any) -> None:
        self.name: str = "a device" if node is None else node.name
        self.callsite: list[Any] = [] if node is None else node.callsite
        self.root: int = scheduler.issued if node is None else node.root
        self.owner: Owner | None = None if node is None else node.owner
        self._issued_in: object = None if self.owner is None else self.owner.token
        if error is not None and isinstance(error, _CANNOT_CROSS_AWAIT):
            cause, error = error, InstructionError(f"{self.name} raised {error!r}")
            error.__cause__ = cause
        self.error = error
        self._scheduler = scheduler
        self._skipped = ""
        # The number of the last node issued before anyone saw this failure.
        self._known_since: int = scheduler.issued if error is None else sys.maxsize
        self._traceback: Any = None if error is None else error.__traceback__
        while self._traceback is not None and is_ours(self._traceback.tb_frame.f_code):
            self._traceback = self._traceback.tb_next

    @property
    def is_cancellation(self) -> bool:
        return self.error is None or isinstance(self.error, InstructionCancelled)

    def summary(self) -> str:
        """One line, for another process. It does not count as seen."""
        where = f"{self.name}, issued at {locate(self.callsite) or 'an unrecorded line'}"
        if self.error is None:
            return f"{where}, was cancelled"
        return f"{where}, raised {traceback.format_exception_only(self.error)[0].strip()}"

    def report(self, on_behalf_of: Node | None = None) -> Failure:
        """Have a scope, a drain or the exit raise this unless someone sees it first."""
        if len(self._scheduler.unseen) >= _FULL_REPORTS:
            traceback.clear_frames(self._traceback)  # a flood must not keep its inputs alive
        if on_behalf_of is not None:
            self.owner = on_behalf_of.owner
        self._scheduler.unseen[self] = None
        if self.owner is not None:
            self.owner.failures[self] = None
        return self

    def passed_to(self, skipped: Node) -> Failure:
        """The failure of an instruction that did not run because of this one.

        Usually that is this same failure, reported once. A new one is reported where the skip would
        go unnoticed: for a user's function (a later checkpoint, say) or a persistent write issued
        after this was seen, and for a persistent write of another scope.
        """
        covered = self.was_unknown_to(skipped)
        if any(record.is_persistent() for record in skipped.writes):
            scope = None if skipped.owner is None else skipped.owner.token
            covered = covered and scope is self._issued_in
        elif skipped.kind != USER:
            covered = True
        if covered or skipped.cancelling:
            return self
        anew = Failure(self._scheduler, skipped, self.error)
        anew._inherit(self.name, self.callsite, self._traceback)
        return anew.report()

    def was_unknown_to(self, later: Node) -> bool:
        """Whether `later` was issued before anyone had seen this."""
        return later.number <= self._known_since

    def see(self) -> BaseException:
        """The exception, with its issuing stack as a note. It now counts as reported."""
        self._scheduler.unseen.pop(self, None)
        self._known_since = min(self._known_since, self._scheduler.issued)
        owner, self.owner = self.owner, None
        if owner is not None:
            owner.failures.pop(self, None)
        error: Any = self.error
        if error is None:
            error = InstructionCancelled(f"{self.name} was cancelled")
        if stack := format_stack(self.callsite):
            add_note(error, f"Instruction {self.name!r} was issued at:\n{stack}")
        if self._skipped:
            add_note(error, self._skipped)
        # Each raise adds the awaiter's frames; starting afresh keeps them from piling up.
        return BaseException.with_traceback(error, self._traceback)  # type: ignore[no-any-return]

    def _inherit(self, name: str, callsite: list[Any], frames: Any) -> None:
        where = locate(self.callsite) or "an unrecorded line"
        self._skipped = f"So {self.name!r}, issued at {where}, did not run."
        self.name, self.callsite, self._traceback = name, callsite, frames
        self._known_since = sys.maxsize


def first_with_the_rest(failures: list[Failure]) -> BaseException:
    """The exception of the earliest, so that its type is kept, with the others in a note."""
    ordered = sorted(failures, key=lambda failure: failure.root)
    report = describe_failures(ordered[1:])
    error = ordered[0].see()
    if report:
        add_note(error, f"{len(ordered) - 1} more failed unseen:\n{report}")
    return error


def raise_first(failures: list[Failure]) -> None:
    """Raise `first_with_the_rest`. It empties the list, to avoid a reference cycle."""
    try:
        raise first_with_the_rest(failures)
    finally:
        failures.clear()


def describe_unseen(failures: list[Failure]) -> str:
    if not failures:
        return ""
    return f"nobody awaited {len(failures)} failed instruction(s):\n{describe_failures(failures)}"


def describe_failures(failures: list[Failure]) -> str:
    """Tracebacks for the first few failures and a count of the rest; all then count as seen."""
    reports = ["".join(traceback.format_exception(f.see())) for f in failures[:_FULL_REPORTS]]
    rest = Counter(
        f"{type(f.see()).__name__} from {f.name!r}, issued at {format_line(f.callsite)}"
        for f in failures[_FULL_REPORTS:]
    )
    reports += [f"{count} more of {kind}" for kind, count in rest.items()]
    return "\n".join(reports).rstrip("\n")
