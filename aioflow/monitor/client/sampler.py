"""Samples the sessions from outside. Rates come from comparing each sample with the last."""

import time
from collections.abc import Collection

from aioflow._platform import procfs
from aioflow.monitor import protocol
from aioflow.monitor.client import reports, rpc
from aioflow.monitor.client.reports import Sample
from aioflow.monitor.protocol import Record

# The least seconds between two samples, for each topic that has a rate.
_WINDOWS = {"sessions": 0.25, "streams": 0.25, "threads": 0.06}


class Sampler:
    """Making one takes the first sample. `pid` narrows it to one session."""

    def __init__(
        self, topics: Collection[str], pid: int | None = None, *, stacks: bool = False, limit: int
    ) -> None:
        self._topics, self._pid = topics, pid
        wanted = {*topics, "streams"} if "sessions" in topics else topics  # for the activities
        asked = [topic for topic in protocol.TOPICS if topic in wanted]
        self._request = rpc.snapshot_request(asked, stacks=stacks, limit=limit)
        self._window = max(_WINDOWS.get(topic, 0.0) for topic in topics)
        self._earlier = self._first_sample() if self._window else {}
        self._sampled_at = time.monotonic()
        # The first report waits for an unresponsive session once, not twice.
        self._unresponsive = {
            pid: each.reply for pid, each in self._earlier.items() if each.reply.problem
        }

    def report(self) -> Record:
        """What `aioflow inspect --json` prints. Raises `NoSuchSession` for a `pid` without one."""
        time.sleep(max(self._sampled_at + self._window - time.monotonic(), 0))
        unresponsive, self._unresponsive = self._unresponsive, {}
        replies = unresponsive | rpc.ask(
            set(rpc.listed_pids(self._pid)) - set(unresponsive), self._request
        )
        if self._pid is not None and not replies:
            raise rpc.NoSuchSession(self._pid)
        samples = {pid: _sample(pid, replies[pid]) for pid in sorted(replies)}
        earlier, self._earlier, self._sampled_at = self._earlier, samples, time.monotonic()
        sessions = [
            reports.session(self._topics, samples[pid], earlier.get(pid)) for pid in samples
        ]
        report = {"sessions": sessions}
        if "ranks" in self._topics:
            report["jobs"] = reports.jobs(sessions)
        return reports.with_gpus(report) if "memory" in self._topics else report

    def _first_sample(self) -> dict[int, Sample]:
        pids = rpc.listed_pids(self._pid)
        if "sessions" not in self._topics and "streams" not in self._topics:  # /proc is enough
            return {pid: _sample(pid, rpc.Reply(None)) for pid in pids}
        replies = rpc.ask(pids, rpc.snapshot_request(["streams"]))
        return {pid: _sample(pid, reply) for pid, reply in replies.items()}


def _sample(pid: int, reply: rpc.Reply) -> Sample:
    return Sample(pid, reply, procfs.process(pid), procfs.threads(pid))
