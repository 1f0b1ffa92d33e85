"""Everything that `aioflow run` prints around the job's own output."""

import atexit
import contextlib
import os
import sys
import threading
from typing import TextIO

from aioflow._platform import c_stdio
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import Outcome
from aioflow.jobs.progress import set_display
from aioflow.jobs.ranks.output import tagged
from aioflow.jobs.text import printable
from aioflow.jobs.view import STDERR, STDOUT
from aioflow_cli.views.bars import Bars
from aioflow_cli.views.console import literal_console, print_error, print_text
from aioflow_cli.views.summary import summary

__all__ = ["RunView"]


class RunView:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        # Duplicates, as the job may close or replace sys.stdout, or be stuck holding its lock.
        self._stdout = _duplicate(STDOUT)
        self._stderr = _duplicate(STDERR)
        self._lock = threading.RLock()  # one writer at a time, as the two may be one pipe
        self._shown: Failure | None = None
        self._bars: Bars | None = None
        atexit.register(_flush_job_output)  # Python flushes only the stream now in sys.stdout
        console = literal_console(self._stderr)
        if self._stderr.isatty() and console.is_interactive:
            self._bars = Bars(console)
            set_display(self._bars)

    @property
    def draws_bars(self) -> bool:
        return self._bars is not None

    def write(self, descriptor: int, lines: bytes) -> None:
        stream = self._stdout if descriptor == STDOUT else self._stderr
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not (self._bars and stream.isatty() and self._bars.print_above(lines)):
                stream.buffer.write(lines)
                stream.buffer.flush()

    def note(self, lines: str) -> None:
        self.write(STDERR, printable(lines).encode(self._stderr.encoding, "backslashreplace"))

    def show_error(self, outcome: Outcome) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._bars is not None:
                self._bars.stop()
            if outcome.error is not None and outcome.error is not self._shown:
                self._shown = outcome.error
                self._print_error(outcome, outcome.error)

    def finish(self, outcome: Outcome) -> None:
        with contextlib.suppress(OSError):
            if self._bars is not None:
                self._bars.stop()
            _flush_job_output()
        self.show_error(outcome)
        # A reader that has gone away does not change the exit code.
        with self._lock, contextlib.suppress(OSError), self._stdout:
            if self._as_json:
                # Threads and exit handlers of the job may still print, but not after the JSON.
                os.dup2(self._stderr.fileno(), STDOUT)
                # The job, its C libraries or its children may have left a line unfinished.
                self._stdout.write(f"\n{outcome.to_json_line()}\n")
            elif outcome.status != "invalid":
                literal_console(self._stdout).print(summary(outcome))

    def _print_error(self, outcome: Outcome, error: Failure) -> None:
        if error.rank is not None and outcome.ranks > 1:
            if outcome.status == "invalid":
                print_error(f"{error.message} (rank {error.rank})", self._stderr)
            else:
                what = error.headline() if error.traceback else error.message
                print_error(f"rank {error.rank} failed: {what}", self._stderr)
                self.note(tagged(error.traceback or "", error.rank))
            return
        if error.traceback:
            print_text(error.traceback.rstrip("\n"), self._stderr)
        # The traceback of a failure already ends with its message.
        if outcome.status != "failed" or not error.traceback:
            print_error(error.message, self._stderr)


def _duplicate(descriptor: int) -> TextIO:
    original = sys.stdout if descriptor == STDOUT else sys.stderr
    if original is None:  # started with it closed
        return open(os.devnull, "w")
    return open(os.dup(descriptor), "w", encoding=original.encoding, errors="backslashreplace")


def _flush_job_output() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()
    c_stdio.flush()
