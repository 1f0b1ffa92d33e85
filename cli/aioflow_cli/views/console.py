"""Consoles that print users' text as it is: no markup, emoji codes, highlighting or wrapping."""

import sys
from typing import TextIO

from rich.console import Console
from rich.text import Text

from aioflow.jobs.text import printable

__all__ = ["literal_console", "print_error", "print_text"]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit with 1, whatever the job's status


def literal_console(file: TextIO) -> Console:
    return _Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_text(text: str, file: TextIO) -> None:
    literal_console(file).print(Text(printable(text)))


def print_error(message: str, file: TextIO | None = None) -> None:
    line = Text.assemble(("error: ", "bold red"), printable(message))
    literal_console(file or sys.stderr).print(line)
