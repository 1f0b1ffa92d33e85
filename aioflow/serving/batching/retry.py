"""Which part of a failed batch to run next, to find the items at fault. No I/O here."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_FAILURES_BEFORE_PROBING = 2
_FAILURES_IN_AN_OUTAGE = 8


class Bisection(Generic[T]):
    """Halves each part that fails, until single items do.

    In an outage that would take 2n - 1 calls. So if two single items fail before any part has
    succeeded, it tries single ones from all over the batch, and gives up once eight have failed.
    """

    def __init__(self, batch: list[T]) -> None:
        self._parts = [batch]  # a stack
        self._batch = batch
        self._is_up = False  # whether any part has succeeded
        self.failures = 0  # of single items

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def is_outage(self) -> bool:
        return not self._is_up and self.failures >= _FAILURES_IN_AN_OUTAGE

    def pop(self) -> list[T]:
        if self._is_up or self.failures < _FAILURES_BEFORE_PROBING:
            return self._parts.pop()
        # From the middle of the longest untried run, as bad items tend to arrive together.
        at = max(range(len(self._parts)), key=lambda index: len(self._parts[index]))
        part = self._parts[at]
        # Each probe is at another place in eight, or a regular pattern could hide all good items.
        first = self._batch.index(part[0])
        middle = min(
            range(len(part)),
            key=lambda n: ((first + n) % 8 != self.failures, abs(2 * n - len(part))),
        )
        self._parts[at : at + 1] = filter(None, (part[middle + 1 :], part[:middle]))
        return [part[middle]]

    def pop_all(self) -> list[T]:
        parts, self._parts = self._parts, []
        return [item for part in reversed(parts) for item in part]

    def succeeded(self) -> None:
        self._is_up = True

    def failed(self, part: list[T]) -> bool:
        """Record a failure. True if `part` is one item; otherwise its halves are run later."""
        if len(part) == 1:
            self.failures += 1
            return True
        self._parts += part[len(part) // 2 :], part[: len(part) // 2]
        return False
