"""One thing that went wrong, shared by the instruction that failed and all that it spoilt."""

from __future__ import annotations

import asyncio
import copy
import math
import traceback
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from aioflow.runtime import origin
from aioflow.runtime.errors import InstructionCancelled, InstructionError
from aioflow.runtime.ledger import ledger
from aioflow.runtime.states import USER

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction

# Raised in an awaiting task, these would end it silently or be mistaken for its result.
_CANNOT_CROSS_AWAIT = (StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError)
_FULL_REPORTS = 10


class Failure:
    """An exception, or with `error=None` a cancellation, and the instruction that it came from."""

    __slots__ = (
        "_error",
        "_known_since",
        "_skipped",
        "_traceback",
        "name",
        "origin",
        "root",
        "scope",
    )

    def __init__(self, instruction: Instruction[Any] | None, error: BaseException | None) -> None:
        """A device's fault belongs to no one instruction."""
        self.name = instruction.name if instruction else "a device"
        self.origin = instruction._origin if instruction else []
        self.root = instruction._root if instruction else ledger.issued
        self.scope = instruction._scope if instruction else None
        if isinstance(error, _CANNOT_CROSS_AWAIT):
            cause, error = error, InstructionError(f"{self.name} raised {error!r}")
            error.__cause__ = cause
        self._error = error
        self._skipped: tuple[str, origin.Origin] | None = None
        self._known_since = ledger.issued if error is None else math.inf
        self._traceback = error.__traceback__ if error is not None else None
        while self._traceback and origin.is_ours(self._traceback.tb_frame.f_code):
            self._traceback = self._traceback.tb_next

    @property
    def is_cancellation(self) -> bool:
        return self._error is None or isinstance(self._error, InstructionCancelled)

    def summary(self) -> str:
        """One line, for another process. It does not count as seen."""
        where = f"{self.name}, issued at {origin.locate(self.origin) or 'an unrecorded line'}"
        if self._error is None:
            return f"{where}, was cancelled"
        return f"{where}, raised {traceback.format_exception_only(self._error)[0].strip()}"

    def record_unseen(self) -> None:
        """Have a scope, a drain or the exit report this unless someone sees it first."""
        if len(ledger.unseen) >= _FULL_REPORTS:
            traceback.clear_frames(self._traceback)  # a flood must not keep its inputs alive
        ledger.unseen[self] = None
        if self.scope is not None:
            self.scope._failures[self] = None

    def passed_to(self, skipped: Instruction[Any]) -> Failure:
        """The failure of an instruction that did not run because of this one.

        One report covers all that was issued before anyone knew. A user's function that was issued
        afterwards, such as a later checkpoint, must not vanish silently, so it is reported anew.
        """
        if skipped._kind != USER or skipped._number <= self._known_since or skipped._cancelling:
            return self
        anew = copy.copy(self)
        anew.root, anew.scope, anew._known_since = skipped._root, skipped._scope, math.inf
        anew._skipped = skipped.name, skipped._origin
        anew.record_unseen()
        return anew

    def see(self) -> BaseException:
        """The exception, with its issuing stack as a note. It now counts as reported."""
        ledger.unseen.pop(self, None)
        self._known_since = min(self._known_since, ledger.issued)
        scope, self.scope = self.scope, None
        if scope is not None:
            scope._failures.pop(self, None)
        error = self._error
        if error is None:
            error = InstructionCancelled(f"{self.name} was cancelled")
        if stack := origin.format_stack(self.origin):
            add_note(error, f"Instruction {self.name!r} was issued at:\n{stack}")
        if self._skipped is not None:
            name, where = self._skipped
            add_note(error, f"So {name!r}, issued at {origin.format_line(where)}, did not run.")
        # Each raise adds the awaiter's frames; starting afresh keeps them from piling up.
        return BaseException.with_traceback(error, self._traceback)


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but once only, and frozen exception classes take it too."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def raise_all(failures: Sequence[Failure]) -> NoReturn:
    """Raise the first failure, so that its type is kept, with the others in a note."""
    first, *others = sorted(failures, key=lambda failure: failure.root)
    report = describe_all(others)
    error = first.see()
    if others:
        add_note(error, f"{len(others)} more failed unseen:\n{report}")
    raise error


def describe_unseen(failures: Sequence[Failure]) -> str:
    if not failures:
        return ""
    return f"nobody awaited {len(failures)} failed instruction(s):\n{describe_all(failures)}"


def describe_all(failures: Sequence[Failure]) -> str:
    """Tracebacks for the first few failures and a tally of the rest; all then count as seen."""
    reports = ["".join(traceback.format_exception(f.see())) for f in failures[:_FULL_REPORTS]]
    rest = Counter(
        (type(f.see()).__name__, f.name, origin.format_line(f.origin))
        for f in failures[_FULL_REPORTS:]
    )
    reports += [
        f"{count} more of {kind} from {name!r}, issued at {line}"
        for (kind, name, line), count in rest.items()
    ]
    return "\n".join(reports).rstrip("\n")
