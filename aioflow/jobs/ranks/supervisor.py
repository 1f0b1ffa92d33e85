"""Starts a job's ranks, stops them all when one fails, and works out how the job ended."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from aioflow._platform import reaper
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import EXIT_FAILED, Outcome, StopReason, stopped
from aioflow.jobs.ranks import traces
from aioflow.jobs.ranks.listener import Event, Listener
from aioflow.jobs.ranks.output import Logs
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.ranks.root_cause import RankOutcomes, name_ranks
from aioflow.jobs.view import View

__all__ = ["Supervisor"]

# In seconds. After a failure the first three follow one another, and must stay under 10 in all.
_FAILURE_GRACE = 2.0  # for other ranks to see the failure in a collective
_STOP_TIMEOUT = 4.0  # from SIGTERM to SIGKILL
_KILL_TIMEOUT = 2.0  # from telling the reapers to kill, to killing mpiexec
_REPORT_MARGIN = 2.5  # added to shutdown_timeout, for a rank to say where it is stuck
_START_MARGIN = 30.0  # added to the job's timeout until a rank has begun
_PRINT_TIMEOUT = 1.0
_LONGEST_WAIT = 0.25  # a signal that another thread receives does not end a wait


class Supervisor:
    """Runs on the main thread, which owns its state and waits only for events and timers.

    Two helper threads, the listener and the printer, do all that a full pipe can block.
    """

    def __init__(self, plan: Plan, config: JobConfig, trace: Path | None, view: View) -> None:
        """Takes over the signals. Raises `ConfigError`."""
        self._plan, self._config, self._view = plan, config, view
        self._trace = None if plan.direct else trace
        try:
            self._logs = Logs(config.log_dir, plan.ranks)
        except OSError as error:
            cause = f"cannot write {error.filename}: {error.strerror}"
            raise ConfigError(config.locations["log_dir"], cause) from None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._timers: dict[Callable[[], None], float] = {}
        self._outcomes = RankOutcomes()
        self._started = False  # some rank's process exists
        self._running: set[int] = set()
        self._began: float | None = None  # when the first rank began to import the job
        self._shutdown_timeout = 0.0  # the ranks', once one has begun
        self._cause: Outcome | None = None  # the failure that has been announced
        self._reason: StopReason | None = None
        self._killed: list[int] = []
        self._done = self._interrupted = False
        for number in (*reaper.STOP_SIGNALS, *(reaper.USER_SIGNALS if plan.direct else ())):
            signal.signal(number, lambda number, _: self._events.put(Event("signal", 0, number)))

    def run(self) -> Outcome:
        """Returns once the ranks are gone and the outcome has been shown."""
        if self._trace is not None:
            traces.clear(self._trace, self._plan.world_size)
        self._process = self._start()
        listener = Listener(self._plan, self._view, self._logs, self._post)
        threading.Thread(target=listener.listen, args=(self._process.stdout,), daemon=True).start()
        printer = threading.Thread(target=self._print_reports, daemon=True)
        printer.start()
        if self._config.timeout is not None:
            self._call_later(self._time_out, self._config.timeout + _START_MARGIN)
        while not self._done:
            self._step()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_TIMEOUT)
        self._process.kill()
        outcome = self._conclude(self._process.wait())
        if self._plan.ranks[0] == 0 or outcome.error is not None:
            self._reports.put(partial(self._view.finish, outcome))
        self._reports.put(None)
        while printer.is_alive():  # wait for a slow reader, such as a pager, unless interrupted
            printer.join(_PRINT_TIMEOUT)
            if self._interrupted or not self._events.empty():
                break
        return outcome

    def _start(self) -> subprocess.Popen[bytes]:
        plan = self._plan
        try:
            return subprocess.Popen(
                plan.command,
                env=plan.env,
                stdin=None if plan.direct else subprocess.DEVNULL,  # mpiexec chokes on much input
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                close_fds=not plan.direct,  # MPI reaches the user's launcher through a descriptor
                start_new_session=True,  # so that a terminal's Ctrl-C comes only through here
                preexec_fn=partial(reaper.die_with_parent, os.getpid()),
            )
        except OSError as error:
            cause = f"cannot run {plan.command[0]}: {error.strerror}"
            raise ConfigError(Location("environment"), cause) from None

    def _post(self, event: Event) -> None:
        """On the listener's thread. It pauses, so that a failure prints before later output."""
        decisive = self._cause is None and event.kind in ("outcome", "ended")
        self._events.put(event)
        if decisive:
            shown = threading.Event()
            self._events.put(Event("print", 0, shown.set))
            shown.wait(_PRINT_TIMEOUT)

    def _step(self) -> None:
        for action, due in list(self._timers.items()):
            if due <= time.monotonic() and action in self._timers:
                del self._timers[action]
                action()
        wait = min(self._timers.values(), default=math.inf) - time.monotonic()
        with contextlib.suppress(queue.Empty):
            self._handle(self._events.get(timeout=min(max(wait, 0), _LONGEST_WAIT)))
        if not self._outcomes.stopping and self._outcomes.failures():
            self._timers.pop(self._time_out, None)
            self._call_later(self._stop_survivors, _FAILURE_GRACE)
            self._find_cause(final=False)

    def _handle(self, event: Event) -> None:
        match event:
            case ("started", rank, _):
                self._started = True
                self._running.add(rank)
                if self._outcomes.stopping:
                    self._process.send_signal(signal.SIGTERM)  # reapers ignore all but the first
            case ("begun", _, shutdown_timeout) if self._began is None:
                self._began, self._shutdown_timeout = time.monotonic(), shutdown_timeout
                if self._time_out in self._timers:
                    self._call_later(self._time_out, self._config.timeout or 0)
            case ("outcome", rank, outcome):
                self._outcomes.reported(rank, outcome)
            case ("ended", rank, code) if rank in self._running:
                self._running.remove(rank)
                self._outcomes.ended(rank, code)
            case ("signal", _, number) if number in reaper.USER_SIGNALS:
                self._process.send_signal(number)
            case ("signal", _, number):
                self._interrupt(signal.Signals(number))
            case ("print", _, report):
                self._reports.put(report)
            case ("closed", _, _):
                self._done = True

    def _call_later(self, action: Callable[[], None], seconds: float) -> None:
        self._timers[action] = min(self._timers.get(action, math.inf), time.monotonic() + seconds)

    def _time_out(self) -> None:
        self._interrupt("timeout")

    def _interrupt(self, reason: StopReason) -> None:
        self._interrupted = True
        if self._outcomes.stopping:
            if reason == signal.SIGINT:
                self._kill()
        elif self._outcomes.failures():
            self._stop_survivors()
        else:
            self._reason = reason
            self._stop(signal.SIGTERM if reason == "timeout" else reason)
            self._call_later(self._kill, self._shutdown_timeout + _REPORT_MARGIN)

    def _stop_survivors(self) -> None:
        self._find_cause(final=True)
        self._stop(signal.SIGTERM)
        self._call_later(self._kill, min(_STOP_TIMEOUT, self._shutdown_timeout + _REPORT_MARGIN))

    def _stop(self, number: int) -> None:
        self._outcomes.stopping = True
        self._timers.clear()
        if self._started:
            self._process.send_signal(number)
        else:
            self._kill_launcher()

    def _kill(self) -> None:
        self._killed = sorted(self._running - self._outcomes.by_rank.keys())
        self._process.send_signal(reaper.KILL)
        self._call_later(self._kill_launcher, _KILL_TIMEOUT)

    def _kill_launcher(self) -> None:
        """Kill mpiexec. Its proxies then kill the reapers, and the reapers their ranks."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any ssh that hangs
        self._call_later(self._stop_listening, _PRINT_TIMEOUT)

    def _stop_listening(self) -> None:
        self._done = True

    def _find_cause(self, *, final: bool) -> None:
        if self._cause is None and (cause := self._outcomes.cause(final=final)):
            self._announce(cause)

    def _announce(self, cause: Outcome) -> None:
        self._cause = dataclasses.replace(cause, ranks=self._plan.world_size)
        self._reports.put(partial(self._view.show_error, self._cause))

    def _print_reports(self) -> None:
        while report := self._reports.get():
            report()

    def _conclude(self, launcher_status: int) -> Outcome:
        outcomes, size = self._outcomes, self._plan.world_size
        if self._reason is not None:
            remark = f"; {name_ranks(self._killed)} had to be killed" if self._killed else ""
            self._announce(stopped(self._reason, self._config.timeout, remark))
        self._find_cause(final=True)
        if self._cause is None and (silent := set(self._plan.ranks) - outcomes.by_rank.keys()):
            how = "ended" if self._started else "could not start the ranks: it ended"
            message = f"mpiexec {how} with status {launcher_status}, with no word from "
            message += name_ranks(sorted(silent))
            if self._config.hosts and not self._started:  # mpiexec may exit before it relays why
                message += "; check that `ssh HOST true` works for each host, with no password"
            failure = Failure("LaunchError", message)
            self._announce(Outcome(status="failed", exit_code=EXIT_FAILED, error=failure))
        for rank, each in outcomes.by_rank.items():
            if each.error is not None:
                report = each.error.traceback or f"{each.error.message}\n"
                self._logs.write(rank, report.encode(errors="backslashreplace"))
        notes = outcomes.other_failures(self._cause) if self._cause else ""
        for problem in filter(None, (self._logs.problem, self._join_traces())):
            notes += f"aioflow: {problem}\n"
        self._reports.put(partial(self._view.note, notes))

        known = [each for _, each in sorted(outcomes.by_rank.items())]
        with_device = next((each for each in known if each.device), None)
        return dataclasses.replace(
            self._cause or known[0],
            name=self._config.name,
            ranks=size,
            seconds=round(time.monotonic() - self._began, 3) if self._began else 0.0,
            device=with_device.device if with_device else None,
            device_fallback=with_device.device_fallback if with_device else None,
            peak_host_memory=max((each.peak_host_memory for each in known), default=0),
            peak_gpu_memory=max((each.peak_gpu_memory or 0 for each in known), default=0) or None,
        )

    def _join_traces(self) -> str | None:
        try:
            if self._trace is not None:
                traces.join(self._trace, self._plan.world_size)
        except OSError as error:
            return f"could not join the ranks' traces in {self._trace}: {error.strerror}"
        return None
