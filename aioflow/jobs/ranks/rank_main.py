"""The main program of a rank: runs the job, and reports to its reaper instead of a terminal."""

import atexit
import contextlib
import faulthandler
import json
import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from aioflow._platform import c_stdio, reaper
from aioflow.dist.engine import lifecycle
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import EXIT_FAILED, Outcome
from aioflow.jobs.progress import set_display
from aioflow.jobs.ranks import nesting, rendezvous, traces
from aioflow.jobs.ranks.progress_relay import BarSender
from aioflow.jobs.request import Request
from aioflow.jobs.runner.run import JobRun, Rank
from aioflow.runtime import find_placement, get_options, hooks


class _Reporter:
    """Sends lines of JSON, from any thread of the rank's own process."""

    def __init__(self) -> None:
        self._descriptor = int(os.environ[reaper.REPORT_VARIABLE])
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._exit_code = 0

    def send(self, kind: str, content: Any) -> None:
        if os.getpid() == self._pid:
            line = json.dumps([kind, content]).encode() + b"\n"
            with self._lock, contextlib.suppress(OSError):
                while line:
                    line = line[os.write(self._descriptor, line) :]

    def begin(self) -> None:
        del os.environ[reaper.REPORT_VARIABLE]  # needed until now: `apply_env` may exec
        os.set_inheritable(self._descriptor, False)
        nesting.mark_rank()
        self.send("begun", get_options().shutdown_timeout)

    def report(self, outcome: Outcome) -> None:
        self._exit_code = outcome.exit_code
        self.send("outcome", outcome.to_record())

    def report_lost_ranks(self) -> None:
        """Fail if another rank has died. For a supervisor that sees only this rank."""
        lost = lifecycle.lost_ranks()
        if lost and not self._exit_code:
            message = "; ".join(f"rank {rank} {how}" for rank, how in lost.items())
            failure = Failure("CollectiveError", message, blames=tuple(lost))
            self.report(Outcome(status="failed", exit_code=EXIT_FAILED, error=failure))


def _main(settings: dict[str, Any]) -> int:
    reporter = _Reporter()
    atexit.register(reporter.send, "exiting", None)  # now, so the job's own handlers run before it
    if settings["direct"]:
        hooks.closed.append(reporter.report_lost_ranks)
    faulthandler.enable(all_threads=False)
    c_stdio.line_buffer_stdout()
    if settings["bars"]:
        set_display(BarSender(lambda bars: reporter.send("bars", bars)))
    placement, trace = find_placement(), settings["trace"]
    request = Request(
        path=settings["path"] and Path(_native(settings["path"])),
        entry=settings["entry"] and _native(settings["entry"]),
        argv=settings["argv"] and [_native(each) for each in settings["argv"]],
        overrides=settings["overrides"],
        trace=trace and traces.part(Path(trace), placement.rank),
    )
    rank = Rank(
        placement,
        settings["launched_at"],
        settings["grace"],
        partial(rendezvous.join, placement, settings["ranks_on_hosts"]),
        reporter.begin,
        partial(reporter.send, "handles_sigterm"),
    )
    return JobRun(request, reporter.report, rank=rank).execute()


def _native(text: str) -> str:
    """From a character for each byte, as the supervisor sends it."""
    return os.fsdecode(text.encode("latin-1"))


if __name__ == "__main__":
    sys.exit(_main(json.loads("".join(sys.argv[1:]))))
