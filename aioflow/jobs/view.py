"""The interface through which a run prints. The command line implements it."""

from typing import Protocol

from aioflow.jobs.outcome import Outcome

__all__ = ["STDERR", "STDOUT", "View"]

STDOUT, STDERR = 1, 2


class View(Protocol):
    """Called on any thread. No method raises if stdout or stderr has been closed."""

    @property
    def draws_bars(self) -> bool: ...

    def write(self, descriptor: int, lines: bytes) -> None:
        """Pass on whole lines that a rank has printed."""

    def note(self, lines: str) -> None:
        """Print our own text on stderr."""

    def show_error(self, outcome: Outcome) -> None:
        """Show the error ahead of `finish`, which then does not repeat it."""

    def finish(self, outcome: Outcome) -> None:
        """Print the summary or the JSON."""
