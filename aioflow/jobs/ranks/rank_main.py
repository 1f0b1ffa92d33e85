"""The program of one rank: the ordinary runner, reporting to its reaper instead of a terminal."""

import atexit
import contextlib
import ctypes
import faulthandler
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from aioflow.dist.engine import lifecycle
from aioflow.dist.transports import mpi
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import EXIT_FAILED, Outcome
from aioflow.jobs.progress import set_display
from aioflow.jobs.ranks import reaper, traces
from aioflow.jobs.ranks.progress_relay import Sender
from aioflow.jobs.request import Request
from aioflow.jobs.runner.run import JobRun, Rank
from aioflow.runtime import find_placement, get_options, hooks

_LINE_BUFFERED = 1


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
        del os.environ[reaper.REPORT_VARIABLE]  # kept until now, as the rank may start over
        os.set_inheritable(self._descriptor, False)
        self.send("begun", get_options().shutdown_timeout)

    def report(self, outcome: Outcome) -> None:
        self._exit_code = outcome.exit_code
        self.send("outcome", outcome.to_record())

    def report_lost_ranks(self) -> None:
        """For a supervisor that sees only this rank, and must not call the job a success."""
        lost = lifecycle.lost_ranks()
        if lost and not self._exit_code:
            message = "; ".join(f"rank {rank} {how}" for rank, how in lost.items())
            failure = Failure("CollectiveError", message, blames=tuple(lost))
            self.report(Outcome(status="failed", exit_code=EXIT_FAILED, error=failure))

    def leave_after_bad_end(self) -> None:
        """mpi4py would finalise MPI next, which waits for ranks that may never get there."""
        if self._exit_code and os.getpid() == self._pid:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            ctypes.CDLL(None).fflush(None)
            os._exit(self._exit_code)


def _main(orders: dict[str, Any]) -> int:
    reporter = _Reporter()
    atexit.register(reporter.leave_after_bad_end)  # now, so the job's own handlers run before it
    if orders["direct"]:
        hooks.closed.append(reporter.report_lost_ranks)
    faulthandler.enable(all_threads=False)
    with contextlib.suppress(AttributeError, ValueError):  # C's stdout would wait for 4 KiB
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
    if orders["bars"]:
        set_display(Sender(lambda bars: reporter.send("bars", bars)))
    here, trace = find_placement(), orders["trace"]
    request = Request(
        path=Path(orders["path"]),
        overrides=orders["overrides"],
        trace=trace and traces.part(Path(trace), here.rank),
    )
    rank = Rank(here, orders["launched_at"], mpi.connect, reporter.begin)
    return JobRun(request, reporter.report, rank=rank).execute()


if __name__ == "__main__":
    sys.exit(_main(json.loads(sys.argv[1])))
