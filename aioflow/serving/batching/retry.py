"""Which part of a failed batch to run next, to find the items at fault. No I/O here."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_FAILURES_BEFORE_PROBING = 2
_FAILURES_IN_AN_OUTAGE = 8


class Bisection(Generic[T]):
    """Halves each part that fails, until single items do.

    In an outage that would take 2n - 1 calls. So after two single items have failed in a row, it
    tries single ones from all over the batch, and gives up once eight in a row have failed.
    """

    def __init__(self, batch: list[T]) -> None:
        self._parts = [batch]  # a stack
        self.failures_in_a_row = 0  # of single items

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def is_outage(self) -> bool:
        return self.failures_in_a_row >= _FAILURES_IN_AN_OUTAGE

    def pop(self) -> list[T]:
        if self.failures_in_a_row < _FAILURES_BEFORE_PROBING:
            return self._parts.pop()
        # From the middle of the longest untried run, as bad items tend to arrive together.
        at = max(range(len(self._parts)), key=lambda index: len(self._parts[index]))
        part = self._parts[at]
        middle = len(part) // 2
        self._parts[at : at + 1] = filter(None, (part[middle + 1 :], part[:middle]))
        return [part[middle]]

    def pop_all(self) -> list[T]:
        parts, self._parts = self._parts, []
        return [item for part in reversed(parts) for item in part]

    def succeeded(self) -> None:
        self.failures_in_a_row = 0

    def failed(self, part: list[T]) -> bool:
        """Whether `part` is to blame. If that is not known yet, its halves are run later."""
        if len(part) == 1:
            self.failures_in_a_row += 1
            return True
        self._parts += part[len(part) // 2 :], part[: len(part) // 2]
        return False
