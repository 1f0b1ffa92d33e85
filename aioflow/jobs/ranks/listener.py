"""Reads the reapers' messages. Output goes straight on; what needs a decision becomes an event."""

import binascii
import json
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

from aioflow.jobs.outcome import Outcome
from aioflow.jobs.ranks import reaper
from aioflow.jobs.ranks.output import Lines, Logs, tag
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.ranks.progress_relay import Mirror
from aioflow.jobs.view import STDERR, STDOUT, View

__all__ = ["Event", "Listener"]

_MESSAGE = re.compile(re.escape(reaper.MARK) + rb"(\d+) (.) ((?:[\w+/=]{4})*)\n")
_MPIEXEC_CHATTER = re.compile(rb"Ctrl-C")  # its answer to a SIGINT that it is to pass on


class Event(NamedTuple):
    kind: str  # started, begun, outcome or ended, of a rank; else signal, print or closed
    rank: int = 0
    content: Any = None


class _Rank:
    def __init__(self, prefix: str, view: View) -> None:
        self.streams = {
            reaper.STDOUT: Lines(prefix, partial(view.write, STDOUT)),
            reaper.STDERR: Lines(prefix, partial(view.write, STDERR)),
        }
        self.bars = Mirror(prefix)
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
        self._ranks = {rank: _Rank(tag(rank) if tagged else "", view) for rank in plan.ranks}

    def listen(self, messages: IO[bytes]) -> None:
        try:
            for line in messages:
                message = _MESSAGE.search(line)
                other = line[: message.start()] if message else line
                if other.strip() and not _MPIEXEC_CHATTER.search(other):
                    self._view.write(STDERR, b"[mpiexec] " + other.rstrip() + b"\n")
                if message:
                    rank = self._plan.ranks[0] if self._plan.direct else int(message[1])
                    self._hear(rank, message[2], binascii.a2b_base64(message[3]))
            for each in self._ranks.values():
                each.flush()
        finally:
            messages.close()
            self._post(Event("closed"))

    def _hear(self, number: int, kind: bytes, data: bytes) -> None:
        rank = self._ranks[number]
        if kind in rank.streams:
            self._logs.write(number, data)
            rank.streams[kind].feed(data)
        elif kind == reaper.STARTED:
            self._post(Event("started", number))
        elif kind == reaper.ENDED:
            self._post(Event("ended", number, int(data)))
            rank.flush()
        else:
            rank.report += data
            if b"\n" in data:
                *lines, rank.report = rank.report.split(b"\n")
                for line in lines:
                    self._hear_report(number, *json.loads(line))

    def _hear_report(self, number: int, kind: str, content: Any) -> None:
        if kind == "bars":
            self._ranks[number].bars.show(content)
        else:
            content = Outcome.from_record(content) if kind == "outcome" else content
            self._post(Event(kind, number, content))
