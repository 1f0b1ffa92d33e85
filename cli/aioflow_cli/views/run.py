"""Everything that `aioflow run` prints around the job's own output."""

import contextlib
import ctypes
import os
import sys
from typing import TextIO

from aioflow.jobs.outcome import Outcome
from aioflow.jobs.progress import set_display
from aioflow_cli.views.bars import Bars
from aioflow_cli.views.console import literal_console, print_error, print_text
from aioflow_cli.views.summary import summary

__all__ = ["RunView"]

_STDOUT, _STDERR = 1, 2


class RunView:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        # Copies of our own, as the job may close, replace or be stuck inside the usual ones.
        self._stdout = _duplicate(_STDOUT)
        self._stderr = _duplicate(_STDERR)
        self._bars: Bars | None = None
        console = literal_console(self._stderr)
        if self._stderr.isatty() and console.is_interactive:
            self._bars = Bars(console)
            set_display(self._bars)

    def finish(self, outcome: Outcome) -> None:
        with contextlib.suppress(OSError):
            if self._bars is not None:
                self._bars.stop()
            _flush_job_output()
            self._print_error(outcome)
        # A reader that has gone away does not change the exit code.
        with contextlib.suppress(OSError), self._stdout:
            if self._as_json:
                # Threads and exit handlers of the job may print yet, but not after the JSON.
                os.dup2(self._stderr.fileno(), _STDOUT)
                # The job, its C libraries or its children may have left a line unfinished.
                self._stdout.write(f"\n{outcome.to_json_line()}\n")
            elif outcome.status != "invalid":
                literal_console(self._stdout).print(summary(outcome))

    def _print_error(self, outcome: Outcome) -> None:
        if outcome.error is None:
            return
        if outcome.error.traceback:
            print_text(outcome.error.traceback.rstrip("\n"), self._stderr)
        # The traceback of a failure already ends with its message.
        if outcome.status != "failed" or not outcome.error.traceback:
            print_error(outcome.error.message, self._stderr)


def _duplicate(descriptor: int) -> TextIO:
    original = sys.stdout if descriptor == _STDOUT else sys.stderr
    if original is None:  # started with it closed
        return open(os.devnull, "w")
    return open(os.dup(descriptor), "w", encoding=original.encoding, errors="backslashreplace")


def _flush_job_output() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()
    ctypes.CDLL(None).fflush(None)  # what C libraries have buffered
