"""What a run needs from whoever shows it."""

from typing import Protocol

from aioflow.jobs.outcome import Outcome

__all__ = ["STDERR", "STDOUT", "View"]

STDOUT, STDERR = 1, 2


class View(Protocol):
    """Called on any thread. A reader that has gone away raises nothing."""

    @property
    def draws_bars(self) -> bool: ...

    def write(self, descriptor: int, lines: bytes) -> None:
        """Pass on whole lines that a rank has printed."""

    def note(self, lines: str) -> None:
        """Say something on stderr."""

    def show_error(self, outcome: Outcome) -> None:
        """Show the error ahead of `finish`, which then does not repeat it."""

    def finish(self, outcome: Outcome) -> None: ...
