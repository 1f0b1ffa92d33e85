"""Which instructions and streams belong to a test, for the pytest plugin.

They are told apart by their numbers, not by context variables, so work counts whichever thread or
event loop the test issued it from.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aioflow.runtime import failure, origin, session, threads, waiting
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.lane import Lane, next_lane_number
from aioflow.runtime.ledger import change, ledger
from aioflow.runtime.stream import Stream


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

    @staticmethod
    def position() -> Position:
        return Position(ledger.issued, next_lane_number())

    def exclude_since(self, start: Position | None) -> None:
        self._excluded.append((start or Position(), self.position()))

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the test's work, by default for as long as exit would."""
        if ledger.started:
            limit = ledger.options.shutdown_timeout if timeout is None else timeout
            waiting.block_for_all(self._unfinished, limit)

    def take_failures(self) -> str:
        return failure.describe_unseen(
            [each for each in list(ledger.unseen) if self._owns(0, each.root)]
        )

    def end_leaks(self, fixture_values: Iterable[object]) -> str:
        """Cancel unfinished work and close open streams; returns a report of them."""
        stuck = self._unfinished()
        leaks = [
            f"instruction {each.name!r} is unfinished, issued at {origin.format_line(each._origin)}"
            for each in stuck
        ]
        for each in stuck:
            each.cancel()
        spared = {value._lane for value in fixture_values if isinstance(value, Stream)}
        if self._open_lanes() - spared:
            gc.collect()
        for lane in self._open_lanes() - spared:
            leaks.append(f"{threads.describe(lane)} is still open")
            lane.closing = True
            change(lane.dismiss_if_unused)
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


def take_leftover_failures() -> str:
    """Failures of fixtures' work, and of work that outlasted its test."""
    ledger.answered_for = 0
    return failure.describe_unseen(list(ledger.unseen))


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
