"""One start of a job's ranks: stops them all when one fails, and works out how they ended."""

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
from aioflow.jobs.ranks import mpiexec, traces
from aioflow.jobs.ranks.deadline import TEARDOWN_TIMEOUT, KillDeadline
from aioflow.jobs.ranks.listener import Event, Listener
from aioflow.jobs.ranks.output import Logs
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.ranks.root_cause import RankOutcomes, name_ranks
from aioflow.jobs.view import View

__all__ = ["PRINT_TIMEOUT", "Attempt"]

# In seconds. After a failure the first three follow one another, and must stay under 10 in all.
_FAILURE_GRACE = 2.0  # for other ranks to see the failure in a collective
_STOP_TIMEOUT = 4.0  # from SIGTERM to SIGKILL, unless the job has a grace period
_KILL_TIMEOUT = 2.0  # from telling the reapers to kill, to killing mpiexec
_START_MARGIN = 30.0  # added to the job's timeout until a rank has begun
PRINT_TIMEOUT = 1.0
_LONGEST_WAIT = 0.25  # a signal that another thread receives does not end a wait


def _prepare_child(parent: int) -> None:
    reaper.die_with_parent(parent)
    # A batch system may signal every process of a job, and mpiexec would die of these two.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGHUP})


class Attempt:
    """Runs on the main thread, which owns its state and waits only for events and timers.

    The listener's thread, and the one behind `print_later`, do all that a full pipe can block.
    """

    def __init__(
        self,
        plan: Plan,
        config: JobConfig,
        trace: Path | None,
        view: View,
        print_later: Callable[[Callable[[], None]], None],
        *,
        restarts: int,
        began: float | None,
    ) -> None:
        """Raises `ConfigError`. `began` is an earlier attempt's: the timeout covers them all."""
        self._plan, self._config, self._view, self._print_later = plan, config, view, print_later
        self._trace = None if plan.direct else trace
        self._env = plan.env | ({"TORCHELASTIC_RESTART_COUNT": str(restarts)} if restarts else {})
        try:
            self._logs = Logs(config.log_dir, plan.ranks, restarts)
        except OSError as error:
            cause = f"cannot write {error.filename}: {error.strerror}"
            raise ConfigError(config.locations["log_dir"], cause) from None
        self.began = began  # when the first rank began to import the job
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._timers: dict[Callable[[], None], float] = {}
        self._outcomes = RankOutcomes(of_script=config.is_script)
        self._pids: dict[int, int] = {}  # of the ranks that have started, each on its own host
        self._running: set[int] = set()
        self._exiting: set[int] = set()  # those that run no more of the job's code
        self._idle: set[int] = set()  # those whose reapers only wait to be ended
        self._handle_sigterm: set[int] = set()  # the ranks whose job has a handler of its own
        self._shutdown_timeout = 0.0  # the ranks', once one has begun
        self._cause: Outcome | None = None  # the failure that has been announced
        self._reason: StopReason | None = None
        self._deadline: KillDeadline | None = None  # None again once the ranks have been killed
        self._killed = ""  # which ranks had to be killed, and after how long
        self._user_signals: list[int] = []  # all that have been received
        self._signals_sent = 0  # how many of those have been passed on
        self._done = False

    def run(self) -> Outcome:
        """Returns once the ranks are gone."""
        if self._trace is not None:
            traces.clear(self._trace, self._plan.world_size)
        self._process = self._start()
        listener = Listener(self._plan, self._view, self._logs, self._post)
        threading.Thread(target=listener.listen, args=(self._process.stdout,), daemon=True).start()
        if (timeout := self._config.timeout) is not None:
            now = time.monotonic()
            self._call_later(self._time_out, (self.began or now + _START_MARGIN) + timeout - now)
        while not self._done:
            self._step()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_TIMEOUT)
        self._process.kill()
        return self._conclude(self._process.wait())

    def receive_signal(self, number: int) -> None:
        """Safe to call in a signal handler."""
        self._events.put(Event("signal", 0, number))

    def may_restart(self) -> bool:
        """Whether it ended in a failure that is neither a bad config nor the user's wish."""
        if self._cause is None or self._cause.error is None or self._reason or not self._pids:
            return False
        invalid = any(each.status == "invalid" for each in self._outcomes.by_rank.values())
        wished = {signal.Signals(number).name for number in (signal.SIGINT, *self._user_signals)}
        return not (invalid or self._cause.error.type in wished or self._is_preempted())

    def _is_preempted(self) -> bool:
        """Whether a rank has exited after a signal such as a batch system's SIGUSR1."""
        error = self._cause.error if self._cause else None
        return bool(self._user_signals and error and self._outcomes.is_deliberate(error))

    def _start(self) -> subprocess.Popen[bytes]:
        plan = self._plan
        try:
            return subprocess.Popen(
                plan.command,
                env=self._env,
                stdin=None if plan.direct else subprocess.DEVNULL,  # mpiexec chokes on much input
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                close_fds=not plan.direct,  # MPI reaches the user's launcher through a descriptor
                start_new_session=True,  # so that a terminal's Ctrl-C comes only through here
                preexec_fn=partial(_prepare_child, os.getpid()),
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
            shown.wait(PRINT_TIMEOUT)

    def _step(self) -> None:
        for action, due in list(self._timers.items()):
            if due <= time.monotonic() and action in self._timers:
                del self._timers[action]
                action()
        wait = min(self._timers.values(), default=math.inf) - time.monotonic()
        with contextlib.suppress(queue.Empty):
            self._handle(self._events.get(timeout=min(max(wait, 0), _LONGEST_WAIT)))
        if not self._outcomes.stopping:
            self._schedule_stop()
        self._pass_on_signals()
        self._kill_if_overdue()

    def _schedule_stop(self) -> None:
        if self._outcomes.failures():
            self._timers.pop(self._time_out, None)
            self._find_cause(final=False)
            saving = self._config.grace if self._is_preempted() else 0  # in their own handlers
            self._call_later(self._stop_survivors, max(saving, _FAILURE_GRACE))
        elif self._config.hosts and self._outcomes.left_early and self._all_exiting():
            # Ranks on other hosts cannot see that one has left, and would wait for it for ever.
            self._call_later(self._stop_survivors, TEARDOWN_TIMEOUT)

    def _handle(self, event: Event) -> None:
        match event:
            case ("started", rank, pid):
                self._pids[rank] = pid
                self._running.add(rank)
                if self._outcomes.stopping:
                    self._process.send_signal(signal.SIGTERM)  # reapers ignore all but the first
            case ("begun", _, shutdown_timeout):
                self.began = self.began or time.monotonic()
                self._shutdown_timeout = shutdown_timeout
                if self._time_out in self._timers:  # `_call_later` never postpones
                    self._call_later(self._time_out, self._config.timeout or 0)
            case ("handles_sigterm", rank, True):
                self._handle_sigterm.add(rank)
            case ("handles_sigterm", rank, False) if not self._outcomes.stopping:
                self._handle_sigterm.discard(rank)
            case ("exiting", rank, _):
                self._exiting.add(rank)
            case ("outcome", rank, outcome):
                self._outcomes.reported(rank, outcome)
            case ("ended", rank, code) if rank in self._running:
                self._running.remove(rank)
                self._outcomes.ended(rank, code)
            case ("idle", rank, _):
                self._idle.add(rank)
                if len(self._idle) == len(self._plan.ranks):
                    self._kill()
            case ("signal", _, number) if number in reaper.USER_SIGNALS:
                self._user_signals.append(number)
            case ("signal", _, number):
                self._interrupt(signal.Signals(number))
            case ("print", _, report):
                self._print_later(report)
            case ("closed", _, _):
                self._done = True

    def _call_later(self, action: Callable[[], None], seconds: float) -> None:
        self._timers[action] = min(self._timers.get(action, math.inf), time.monotonic() + seconds)

    def _pass_on_signals(self) -> None:
        """Once every rank has started, so that none misses one."""
        if len(self._pids) < len(self._plan.ranks):
            return
        for number in self._user_signals[self._signals_sent :]:
            self._signals_sent += 1
            pids = [self._pids[rank] if rank in self._running else 0 for rank in self._plan.ranks]
            if self._config.hosts:
                threading.Thread(
                    target=self._signal_hosts, args=(number, pids), daemon=True
                ).start()
            else:
                reaper.send_signal(filter(None, pids), number)

    def _signal_hosts(self, number: int, pids: list[int]) -> None:
        """On a thread of its own, as it waits for ssh."""
        if not mpiexec.send_signal(self._plan.launcher, self._env, number, pids):
            name = signal.Signals(number).name
            self._view.note(f"aioflow: could not pass {name} on to every host\n")

    def _time_out(self) -> None:
        self._interrupt("timeout")

    def _interrupt(self, reason: StopReason) -> None:
        if self._outcomes.stopping:
            if reason == signal.SIGINT:
                self._kill()
        elif self._outcomes.failures():
            self._stop_survivors()
        else:
            self._reason = reason
            self._stop(signal.SIGTERM if reason == "timeout" else reason)

    def _stop_survivors(self) -> None:
        self._find_cause(final=True)
        self._stop(signal.SIGTERM, _STOP_TIMEOUT)

    def _stop(self, number: int, at_most: float = math.inf) -> None:
        self._outcomes.stopping = True
        self._deadline = KillDeadline(
            number, time.monotonic(), self._shutdown_timeout, self._config.grace, at_most
        )
        self._timers.clear()
        if self._pids:
            self._process.send_signal(number)
        else:
            self._kill_launcher()

    def _kill_if_overdue(self) -> None:
        if self._deadline is not None:
            saving = self._saving()
            when = self._deadline.passed(
                time.monotonic(),
                saving=bool(saving & self._handle_sigterm),
                given_grace=bool(saving) and self._config.given_grace is not None,
            )
            if when is not None:
                self._kill(when)

    def _silent(self) -> set[int]:
        return set(self._plan.ranks) - self._outcomes.by_rank.keys()

    def _unfinished(self) -> set[int]:
        return self._running & self._silent()

    def _all_exiting(self) -> bool:
        return not self._silent() and self._running <= self._exiting

    def _saving(self) -> set[int]:
        """The ranks with a grace period. A thread or an exit handler may save after the job."""
        at_work = self._running - self._exiting
        return at_work & self._handle_sigterm if self._config.given_grace is None else at_work

    def _kill(self, when: str = "") -> None:
        if self._deadline is not None and (ranks := sorted(self._unfinished() or self._saving())):
            self._killed = f"{name_ranks(ranks)} had to be killed{when}"
        self._deadline = None
        self._process.send_signal(reaper.KILL)
        self._call_later(self._kill_launcher, _KILL_TIMEOUT)

    def _kill_launcher(self) -> None:
        """Kill mpiexec. Its proxies then kill the reapers, and the reapers their ranks."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any ssh that hangs
        self._call_later(self._stop_listening, PRINT_TIMEOUT)

    def _stop_listening(self) -> None:
        self._done = True

    def _find_cause(self, *, final: bool) -> None:
        if self._cause is None and (cause := self._outcomes.cause(final=final)):
            self._announce(cause)

    def _announce(self, cause: Outcome) -> None:
        self._cause = dataclasses.replace(cause, ranks=self._plan.world_size)
        self._print_later(partial(self._view.show_error, self._cause))

    def _conclude(self, launcher_status: int) -> Outcome:
        outcomes, size = self._outcomes, self._plan.world_size
        if self._reason is not None:
            remark = f"; {self._killed}" if self._killed else ""
            self._announce(stopped(self._reason, self._config.timeout, remark))
        self._find_cause(final=True)
        if self._cause is None and (silent := self._silent()):
            how = "ended" if self._pids else "could not start the ranks: it ended"
            launcher = "mpiexec" if self._plan.launcher else "the ranks' parent process"
            message = f"{launcher} {how} with status {launcher_status}, with no word from "
            message += name_ranks(sorted(silent))
            if self._config.hosts and not self._pids:  # mpiexec may exit before it relays why
                message += "; check that `ssh HOST true` works for each host, with no password"
            failure = Failure("LaunchError", message)
            self._announce(Outcome(status="failed", exit_code=EXIT_FAILED, error=failure))
        for rank, each in outcomes.by_rank.items():
            if each.error is not None:
                report = each.error.traceback or f"{each.error.message}\n"
                self._logs.write(rank, report.encode(errors="backslashreplace"))
        notes = outcomes.other_failures(self._cause) if self._cause else ""
        killed = None if self._reason else self._killed
        for problem in filter(None, (killed, self._logs.problem, self._join_traces())):
            notes += f"aioflow: {problem}\n"
        self._print_later(partial(self._view.note, notes))

        known = [each for _, each in sorted(outcomes.by_rank.items())]
        with_device = next((each for each in known if each.device), None)
        return dataclasses.replace(
            self._cause or known[0],
            name=self._config.name,
            ranks=size,
            seconds=round(time.monotonic() - self.began, 3) if self.began else 0.0,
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
