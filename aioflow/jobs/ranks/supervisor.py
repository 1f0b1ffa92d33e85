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

from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import EXIT_FAILED, Outcome, StopReason, stopped
from aioflow.jobs.ranks import reaper, traces
from aioflow.jobs.ranks.listener import Event, Listener
from aioflow.jobs.ranks.output import Logs
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.ranks.root_cause import Verdict, name_ranks
from aioflow.jobs.view import View

__all__ = ["Supervisor"]

# In seconds. After a failure the first three follow one another, and must stay under 10 in all.
_GRACE = 2.0  # for the other ranks to meet the failure in a collective, and handle it
_TO_STOP_AFTER_FAILURE = 4.0
_TO_DIE = 2.0  # from telling the reapers to kill, to killing mpiexec
_TO_GIVE_UP = 2.5  # beyond a rank's own patience, for it to say where it is stuck
_TO_START = 30.0  # beyond the job's timeout, if no rank has begun
_TO_PRINT = 1.0
_LONGEST_WAIT = 0.25  # a signal that another thread receives does not end a wait


class Supervisor:
    """Owned by the main thread, which waits for events and alarms and for nothing else."""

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
        self._alarms: dict[Callable[[], None], float] = {}
        self._verdict = Verdict()
        self._started = False
        self._running: set[int] = set()
        self._began: float | None = None
        self._patience = 0.0  # the ranks' shutdown_timeout, once one has begun
        self._cause: Outcome | None = None
        self._reason: StopReason | None = None
        self._killed: list[int] = []
        self._over = self._hurried = False
        for number in (*reaper.STOPS, *(reaper.USER_SIGNALS if plan.direct else ())):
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
            self._set(self._time_out, self._config.timeout + _TO_START)
        while not self._over:
            self._step()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TO_DIE)
        self._process.kill()
        outcome = self._conclude(self._process.wait())
        if self._plan.ranks[0] == 0 or outcome.error is not None:
            self._reports.put(partial(self._view.finish, outcome))
        self._reports.put(None)
        while printer.is_alive():  # a pager may take its time, unless the user wants an end
            printer.join(_TO_PRINT)
            if self._hurried or not self._events.empty():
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
                close_fds=not plan.direct,  # an outer launcher's link to MPI is a descriptor
                start_new_session=True,  # so that a terminal's Ctrl-C comes only through here
                preexec_fn=partial(reaper.die_with_parent, os.getpid()),
            )
        except OSError as error:
            cause = f"cannot run {plan.command[0]}: {error.strerror}"
            raise ConfigError(Location("environment"), cause) from None

    def _post(self, event: Event) -> None:
        """On the listener's thread: output waits, so that the first failure is shown first."""
        decisive = self._cause is None and event.kind in ("outcome", "ended")
        self._events.put(event)
        if decisive:
            shown = threading.Event()
            self._events.put(Event("print", 0, shown.set))
            shown.wait(_TO_PRINT)

    def _step(self) -> None:
        for alarm, due in list(self._alarms.items()):
            if due <= time.monotonic() and alarm in self._alarms:
                del self._alarms[alarm]
                alarm()
        wait = min(self._alarms.values(), default=math.inf) - time.monotonic()
        with contextlib.suppress(queue.Empty):
            self._handle(self._events.get(timeout=min(max(wait, 0), _LONGEST_WAIT)))
        if not self._verdict.stopping and self._verdict.failures():
            self._alarms.pop(self._time_out, None)
            self._set(self._stop_survivors, _GRACE)
            self._settle_cause(final=False)

    def _handle(self, event: Event) -> None:
        match event:
            case ("started", rank, _):
                self._started = True
                self._running.add(rank)
                if self._verdict.stopping:
                    self._process.send_signal(signal.SIGTERM)  # each reaper heeds only the first
            case ("begun", _, patience) if self._began is None:
                self._began, self._patience = time.monotonic(), patience
                if self._time_out in self._alarms:
                    self._set(self._time_out, self._config.timeout or 0)
            case ("outcome", rank, outcome):
                self._verdict.reported(rank, outcome)
            case ("ended", rank, code) if rank in self._running:
                self._running.remove(rank)
                self._verdict.ended(rank, code)
            case ("signal", _, number) if number in reaper.USER_SIGNALS:
                self._process.send_signal(number)
            case ("signal", _, number):
                self._interrupt(signal.Signals(number))
            case ("print", _, report):
                self._reports.put(report)
            case ("closed", _, _):
                self._over = True

    def _set(self, alarm: Callable[[], None], seconds: float) -> None:
        self._alarms[alarm] = min(self._alarms.get(alarm, math.inf), time.monotonic() + seconds)

    def _time_out(self) -> None:
        self._interrupt("timeout")

    def _interrupt(self, reason: StopReason) -> None:
        self._hurried = True
        if self._verdict.stopping:
            if reason == signal.SIGINT:
                self._kill()
        elif self._verdict.failures():
            self._stop_survivors()
        else:
            self._reason = reason
            self._stop(signal.SIGTERM if reason == "timeout" else reason)
            self._set(self._kill, self._patience + _TO_GIVE_UP)

    def _stop_survivors(self) -> None:
        self._settle_cause(final=True)
        self._stop(signal.SIGTERM)
        self._set(self._kill, min(_TO_STOP_AFTER_FAILURE, self._patience + _TO_GIVE_UP))

    def _stop(self, number: int) -> None:
        self._verdict.stopping = True
        self._alarms.clear()
        if self._started:
            self._process.send_signal(number)
        else:
            self._abandon()

    def _kill(self) -> None:
        self._killed = sorted(self._running - self._verdict.outcomes.keys())
        self._process.send_signal(reaper.KILL)
        self._set(self._abandon, _TO_DIE)

    def _abandon(self) -> None:
        """mpiexec's proxies kill the reapers when it dies, and the reapers their ranks."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any ssh that hangs
        self._set(self._stop_listening, _TO_PRINT)

    def _stop_listening(self) -> None:
        self._over = True

    def _settle_cause(self, *, final: bool) -> None:
        if self._cause is None and (cause := self._verdict.cause(final=final)):
            self._announce(cause)

    def _announce(self, cause: Outcome) -> None:
        self._cause = dataclasses.replace(cause, ranks=self._plan.world_size)
        self._reports.put(partial(self._view.show_error, self._cause))

    def _print_reports(self) -> None:
        while report := self._reports.get():
            report()

    def _conclude(self, launcher_status: int) -> Outcome:
        verdict, size = self._verdict, self._plan.world_size
        if self._reason is not None:
            remark = f"; {name_ranks(self._killed)} had to be killed" if self._killed else ""
            self._announce(stopped(self._reason, self._config.timeout, remark))
        self._settle_cause(final=True)
        if self._cause is None and (silent := set(self._plan.ranks) - verdict.outcomes.keys()):
            how = "ended" if self._started else "could not start the ranks: it ended"
            message = f"mpiexec {how} with status {launcher_status}, with no word from "
            message += name_ranks(sorted(silent))
            if self._config.hosts and not self._started:  # mpiexec may exit before it relays why
                message += "; check that `ssh HOST true` works for each host, with no password"
            failure = Failure("LaunchError", message)
            self._announce(Outcome(status="failed", exit_code=EXIT_FAILED, error=failure))
        for rank, each in verdict.outcomes.items():
            if each.error is not None:
                report = each.error.traceback or f"{each.error.message}\n"
                self._logs.write(rank, report.encode(errors="backslashreplace"))
        notes = verdict.aftermath(self._cause) if self._cause else ""
        for problem in filter(None, (self._logs.problem, self._join_traces())):
            notes += f"aioflow: {problem}\n"
        self._reports.put(partial(self._view.note, notes))

        known = [each for _, each in sorted(verdict.outcomes.items())]
        placed = next((each for each in known if each.device), None)
        return dataclasses.replace(
            self._cause or known[0],
            name=self._config.name,
            ranks=size,
            seconds=round(time.monotonic() - self._began, 3) if self._began else 0.0,
            device=placed.device if placed else None,
            device_fallback=placed.device_fallback if placed else None,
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
