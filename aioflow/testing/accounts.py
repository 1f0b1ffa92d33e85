"""Which instructions and streams belong to a test, for the pytest plugin.

They are told apart by their numbers, not by context variables, so work counts whichever thread or
event loop the test issued it from.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aioflow.runtime import failure, origin, session, shutdown, threads, waiting
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.lane import Lane, next_lane_number
from aioflow.runtime.ledger import ledger


class Position(NamedTuple):
    instruction: int = 0
    lane: int = 0


class Account:
    """Everything made since a test began, less what fixtures of wider scope made meanwhile."""

    def __init__(self, start: Position | None = None) -> None:
        self._start = start or Position()
        self._excluded: list[tuple[Position, Position]] = []

    @classmethod
    def starting_now(cls) -> Account:
        ledger.answered_for = ledger.issued
        return cls(cls.position())

    def resume(self) -> None:
        """Let drains raise this account's failures again."""
        ledger.answered_for = self._start.instruction

    @staticmethod
    def position() -> Position:
        return Position(ledger.issued, next_lane_number())

    def exclude_since(self, start: Position | None) -> None:
        start = start or Position()
        self._excluded.append((start, self.position()))
        if start.instruction == ledger.answered_for:  # none of the test's own work lies before it
            ledger.answered_for = ledger.issued

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the test's work, by default for as long as exit would."""
        if ledger.started:
            limit = ledger.options.shutdown_timeout if timeout is None else timeout
            waiting.block_for_all(self._unfinished, limit)

    def take_failures(self) -> str:
        return failure.describe_unseen(
            [each for each in list(ledger.unseen) if self._owns(0, each.root)]
        )

    def cancel_unfinished(self) -> list[str]:
        """Returns a line about each instruction that was unfinished."""
        unfinished = self._unfinished()
        for each in unfinished:
            each.cancel()
        if unfinished:
            shutdown.limit_waiting()  # a function cannot be cancelled, and may never return
        return [
            f"instruction {each.name!r} is unfinished, issued at {origin.format_line(each._origin)}"
            for each in unfinished
        ]

    def end_leaks(self, drop_fixture_values: Callable[[], None]) -> str:
        """Cancel unfinished work; returns a report of that and of the streams still open."""
        leaks = self.cancel_unfinished()
        if self._open_lanes():
            drop_fixture_values()
        if self._open_lanes():
            gc.collect()
        lanes = sorted(self._open_lanes(), key=lambda lane: lane.number)
        leaks += [f"{threads.describe(lane)} is still open" for lane in lanes]
        return "\n  ".join(["aioflow: the test leaked", *leaks]) if leaks else ""

    def _unfinished(self) -> list[Instruction[Any]]:
        since_start = waiting.issued_between(self._start.instruction, ledger.issued)
        return [each for each in since_start() if self._owns(0, each._root)]

    def _open_lanes(self) -> set[Lane]:
        lanes = {worker.lane for worker in list(ledger.workers.values())}
        return {
            lane for lane in lanes if lane.named and not lane.closing and self._owns(1, lane.number)
        }

    def _owns(self, field: int, number: int) -> bool:
        return number > self._start[field] and not any(
            start[field] < number <= end[field] for start, end in self._excluded
        )


def reset_around_pending_work() -> None:
    """A reset that neither waits for nor cancels what wider fixtures keep running."""
    if ledger.started:
        session.finish_reset()


@contextlib.contextmanager
def options_restored() -> Iterator[None]:
    configured = ledger.configured
    try:
        yield
    finally:
        ledger.configured = configured
        ledger.configure({})
