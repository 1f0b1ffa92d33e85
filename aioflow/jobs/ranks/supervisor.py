"""Runs a job's ranks, again after a failure if it may, and shows how the job ended."""

import dataclasses
import queue
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

from aioflow._platform import reaper
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.outcome import Outcome
from aioflow.jobs.ranks.attempt import PRINT_TIMEOUT, Attempt
from aioflow.jobs.ranks.plan import Plan
from aioflow.jobs.view import View

__all__ = ["Supervisor"]


class Supervisor:
    """Runs on the main thread, which owns its state. A helper thread prints, as that can block."""

    def __init__(self, plan: Plan, config: JobConfig, trace: Path | None, view: View) -> None:
        """Takes over the signals. Raises `ConfigError`."""
        self._plan, self._config, self._view = plan, config, view
        self._reports: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._new_attempt = partial(Attempt, plan, config, trace, view, self._reports.put)
        self._attempt = self._new_attempt(restarts=0, began=None)
        self._stop_signal: int | None = None
        for number in (*reaper.STOP_SIGNALS, *reaper.USER_SIGNALS):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def run(self) -> Outcome:
        """Returns once the ranks are gone and the outcome has been shown."""
        printer = threading.Thread(target=self._print_reports, daemon=True)
        printer.start()
        outcome, restarts, limit = self._attempt.run(), 0, self._config.max_restarts
        while restarts < limit and self._may_restart():
            restarts += 1
            note = f"aioflow: starting all ranks again (restart {restarts} of {limit})\n"
            self._reports.put(partial(self._view.note, note))
            self._attempt = self._new_attempt(restarts=restarts, began=self._attempt.began)
            if self._stop_signal is not None:  # it came between the two attempts
                self._attempt.receive_signal(self._stop_signal)
            outcome = self._attempt.run()
        outcome = dataclasses.replace(outcome, restarts=restarts if limit else None)
        if self._plan.ranks[0] == 0 or outcome.error is not None:
            self._reports.put(partial(self._view.finish, outcome))
        self._reports.put(None)
        while printer.is_alive():  # wait for a slow reader, such as a pager, unless interrupted
            printer.join(PRINT_TIMEOUT)
            if self._stop_signal is not None or outcome.status == "timeout":
                break
        return outcome

    def _may_restart(self) -> bool:
        began, timeout = self._attempt.began, self._config.timeout
        timed_out = began and timeout and time.monotonic() >= began + timeout
        return self._attempt.may_restart() and self._stop_signal is None and not timed_out

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number in reaper.STOP_SIGNALS:
            self._stop_signal = number
        self._attempt.receive_signal(number)

    def _print_reports(self) -> None:
        while report := self._reports.get():
            report()
