"""Looks at the sessions from outside. Rates come from comparing each look with the one before."""

import time
from collections.abc import Collection

from aioflow.monitor import client, procfs, protocol, reports
from aioflow.monitor.protocol import Record
from aioflow.monitor.reports import Sample

# The least time between two looks, for each topic that has a rate.
_WINDOWS = {"sessions": 0.25, "streams": 0.25, "threads": 0.1}
_LEAST_PATIENCE = 0.5


class Survey:
    """Making one takes the first look. `pid` narrows it to one session."""

    def __init__(
        self, topics: Collection[str], pid: int | None = None, *, stacks: bool = False, limit: int
    ) -> None:
        self._topics, self._pid = topics, pid
        asked = [topic for topic in topics if topic in protocol.TOPICS]
        self._request = client.snapshot_request(asked, stacks=stacks, limit=limit)
        self._window = max(_WINDOWS.get(topic, 0.0) for topic in topics)
        self._looked_at = time.monotonic()
        self._earlier = self._first_look() if self._window else {}
        self._first_look_took: float | None = time.monotonic() - self._looked_at

    def report(self) -> Record:
        """What `aioflow inspect --json` prints. Raises `NoSuchSession` for a `pid` without one."""
        time.sleep(max(self._looked_at + self._window - time.monotonic(), 0))
        self._looked_at = time.monotonic()
        earlier, replies = self._earlier, self._ask()
        self._earlier = samples = {pid: _sample(pid, replies[pid]) for pid in sorted(replies)}
        if self._pid is not None and not samples:
            raise client.NoSuchSession(self._pid)
        sessions = [
            reports.session(self._topics, now, earlier.get(now.pid)) for now in samples.values()
        ]
        report = {"sessions": sessions}
        return reports.with_gpus(report) if "memory" in self._topics else report

    def _pids(self) -> list[int]:
        return [pid for pid in client.listed_pids() if self._pid in (None, pid)]

    def _first_look(self) -> dict[int, Sample]:
        if "sessions" not in self._topics and "streams" not in self._topics:
            return {pid: _sample(pid, client.Reply(None)) for pid in self._pids()}
        replies = client.ask(self._pids(), client.snapshot_request(["streams"]))
        return {pid: _sample(pid, reply) for pid, reply in replies.items()}

    def _ask(self) -> dict[int, client.Reply]:
        spent, self._first_look_took = self._first_look_took, None
        if spent is None or spent < client.PATIENCE:
            return client.ask(
                self._pids(), self._request, max(client.PATIENCE - (spent or 0), _LEAST_PATIENCE)
            )
        # The first report waits for a silent session once, not twice.
        silent = {pid: each.reply for pid, each in self._earlier.items() if each.reply.problem}
        time.sleep(self._window)
        return silent | client.ask(set(self._pids()) - set(silent), self._request, _LEAST_PATIENCE)


def _sample(pid: int, reply: client.Reply) -> Sample:
    return Sample(pid, reply, procfs.process(pid), procfs.threads(pid))
