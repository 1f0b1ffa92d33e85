"""Reads the reapers' messages: prints the ranks' output, and posts the rest as events."""

import binascii
import json
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

from aioflow._platform import reaper
from aioflow.jobs.outcome import Outcome
from aioflow.jobs.ranks.output import LineBuffer, Logs, tag
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.ranks.progress_relay import BarMirror
from aioflow.jobs.view import STDERR, STDOUT, View

__all__ = ["Event", "Listener"]

_MESSAGE = re.compile(re.escape(reaper.MARK) + rb"(\d+) (.) ((?:[\w+/=]{4})*)\n")
_MPIEXEC_NOISE = re.compile(rb"Ctrl-C")  # what mpiexec prints when it forwards SIGINT


class Event(NamedTuple):
    """For the supervisor. The kinds, and their content:

    - `started`: a rank's process exists. Its pid, on its own host.
    - `begun`: it is about to import the job. Its `shutdown_timeout`.
    - `handles_sigterm`: whether the job now has a handler of its own.
    - `outcome`: its job is over. The `Outcome`.
    - `exiting`: so are its threads and exit handlers. It may yet wait for the other ranks.
    - `ended`: its process has exited. The exit status.
    - `idle`: on one of several hosts, its reaper has nothing left to do.
    - `signal`: the supervisor has received one. Its number.
    - `print`: a function to call after the reports that are queued for printing.
    - `closed`: there are no more messages.
    """

    kind: str
    rank: int = 0
    content: Any = None


class _RankOutput:
    def __init__(self, prefix: str, view: View) -> None:
        self.streams = {
            reaper.STDOUT: LineBuffer(prefix, partial(view.write, STDOUT)),
            reaper.STDERR: LineBuffer(prefix, partial(view.write, STDERR)),
        }
        self.bars = BarMirror(prefix)
        self.report = bytearray()

    def flush(self) -> None:
        for lines in self.streams.values():
            lines.flush()
        self.bars.show([])


class Listener:
    """Used by one thread, which a full pipe or a stopped terminal may block for any time."""

    def __init__(self, plan: Plan, view: View, logs: Logs, post: Callable[[Event], None]) -> None:
        self._plan, self._view, self._logs, self._post = plan, view, logs, post
        tagged = plan.world_size > 1
        self._ranks = {rank: _RankOutput(tag(rank) if tagged else "", view) for rank in plan.ranks}

    def listen(self, messages: IO[bytes]) -> None:
        try:
            for line in messages:
                message = _MESSAGE.search(line)
                other = line[: message.start()] if message else line
                if other.strip() and not _MPIEXEC_NOISE.search(other):
                    self._view.write(STDERR, b"[mpiexec] " + other.rstrip() + b"\n")
                if message:
                    rank = self._plan.ranks[0] if self._plan.direct else int(message[1])
                    self._handle(rank, message[2], binascii.a2b_base64(message[3]))
            for each in self._ranks.values():
                each.flush()
        finally:
            messages.close()
            self._post(Event("closed"))

    def _handle(self, number: int, kind: bytes, data: bytes) -> None:
        rank = self._ranks[number]
        if kind in rank.streams:
            self._logs.write(number, data)
            rank.streams[kind].feed(data)
        elif kind == reaper.STARTED:
            self._post(Event("started", number, int(data)))
        elif kind == reaper.ENDED:
            self._post(Event("ended", number, int(data)))
            rank.flush()
        elif kind == reaper.IDLE:
            self._post(Event("idle", number))
        else:
            rank.report += data
            if b"\n" in data:
                *lines, rank.report = rank.report.split(b"\n")
                for line in lines:
                    self._handle_report(number, *json.loads(line))

    def _handle_report(self, number: int, kind: str, content: Any) -> None:
        if kind == "bars":
            self._ranks[number].bars.show(content)
        else:
            content = Outcome.from_record(content) if kind == "outcome" else content
            self._post(Event(kind, number, content))
