"""Runs one job in this process, from reading its config to reporting how it ended."""

import asyncio
import contextlib
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import aioflow as af
from aioflow.devices import auto_fallback_reason
from aioflow.jobs.config import JobConfig, load_config
from aioflow.jobs.coroutines import run_coroutine
from aioflow.jobs.entry import load_entry
from aioflow.jobs.environment import apply_env
from aioflow.jobs.errors import ConfigError, Place
from aioflow.jobs.failure import Failure, user_stack
from aioflow.jobs.outcome import EXIT_FAILED, EXIT_INVALID, EXIT_TIMEOUT, Outcome, Status
from aioflow.jobs.results import Json, to_json
from aioflow.jobs.watchdog import StopReason, Watchdog, interrupt
from aioflow.monitor import gpu_peak, identity
from aioflow.runtime import shutdown

__all__ = ["run"]

_REPORT_SECONDS = 1.0  # what reporting may take once the process has to end
_TRACE_SECONDS = 10.0  # and writing the trace


def run(
    path: Path,
    *,
    overrides: Sequence[str] = (),
    ranks: int | None = None,
    trace: Path | None = None,
    report: Callable[[Outcome], None],
) -> int:
    """Run the job that `path` describes, and return the code that the process should exit with.

    This takes over the process: its main thread, signals, environment and session. `report` is
    called exactly once. For a job that will not stop, that happens on another thread, and the
    process then ends without this function returning.
    """
    return _Run(report, trace).execute(path, overrides, ranks)


class _Run:
    """The main thread writes the attributes; the watchdog's reads them when it gives up."""

    def __init__(self, report: Callable[[Outcome], None], trace: Path | None) -> None:
        self._report = report
        self._trace = None if trace is None else af.trace_to(trace)
        self._report_lock = threading.RLock()  # guards _reported
        self._reported: Outcome | None = None
        self._watchdog = Watchdog(self._give_up)
        self._started = time.monotonic()
        self._config: JobConfig | None = None
        self._device: str | None = None
        self._device_fallback: str | None = None

    def execute(self, path: Path, overrides: Sequence[str], ranks: int | None) -> int:
        pid = os.getpid()
        self._watchdog.start()
        result: Json = None
        error: BaseException | None = None
        try:
            with self._watchdog.cancelling(interrupt):
                config = self._config = load_config(path, overrides, ranks)
                self._prepare(config)
                result = self._work(config, pid)
        except BaseException as raised:
            if os.getpid() != pid:
                raise  # a child that the job forked has no run to report
            error = raised

        # Settled here: a timeout that passes while closing did not end the job.
        reason = self._watchdog.reason
        if reason is None and isinstance(error, KeyboardInterrupt):
            reason = signal.SIGINT
        if error is not None or reason is not None:
            self._watchdog.postpone_giving_up(self._watchdog.patience() + _REPORT_SECONDS)
            shutdown.close(cancel=True)

        if reason is not None:
            outcome = self._stopped(reason, error)
        elif isinstance(error, ConfigError):
            outcome = self._outcome("invalid", EXIT_INVALID, Failure("ConfigError", str(error)))
        elif error is not None:
            outcome = self._outcome("failed", EXIT_FAILED, Failure.of(error))
        else:
            outcome = self._outcome("ok", 0, None, result)
        self._save_trace()
        return self._report_once(outcome)

    def _save_trace(self) -> None:
        if self._trace is not None:
            self._trace.save_or_complain()

    def _prepare(self, config: JobConfig) -> None:
        if config.ranks > 1:
            cause = f"{config.ranks} ranks were asked for, but only 1 is supported so far"
            raise ConfigError(config.places["ranks"], cause)
        apply_env(config)
        identity.set_name(config.name)
        gpu_peak.watch()
        environment = Place("environment")
        try:
            session = af.session()
        except ValueError as error:
            in_config = any(name in str(error) for name in config.env)
            raise ConfigError(
                config.places["env"] if in_config else environment, str(error)
            ) from None
        self._watchdog.patience = lambda: session.options.shutdown_timeout
        try:
            if config.device is not None:
                af.configure(device=config.device)
            self._device = str(af.default_device())
        except (ValueError, af.DeviceUnavailable) as error:
            cause = str(error).removeprefix("configure: ")
            raise ConfigError(config.places.get("device", environment), cause) from None
        self._device_fallback = auto_fallback_reason()
        if self._trace is not None:
            try:
                self._trace.start()
            except OSError as error:
                cause = f"cannot write {self._trace.path}: {error.strerror}"
                raise ConfigError(Place("--trace"), cause) from None

    def _work(self, config: JobConfig, pid: int) -> Json:
        self._started = time.monotonic()
        if config.timeout is not None:
            self._watchdog.set_timeout(config.timeout)
        value = None
        try:
            value = load_entry(config)()
            if inspect.iscoroutine(value):
                value = run_coroutine(value, self._watchdog)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        if os.getpid() != pid:
            sys.exit()
        if self._watchdog.reason is not None:
            return None  # the job caught the stop and returned; its pending work is not wanted
        result = to_json(value)
        af.synchronize()
        return result

    def _stopped(self, reason: StopReason, error: BaseException | None) -> Outcome:
        expected = isinstance(error, KeyboardInterrupt | asyncio.CancelledError | SystemExit)
        clean_up = None if error is None or expected else Failure.of(error).traceback
        return self._stop_outcome(reason, "", clean_up)

    def _stop_outcome(self, reason: StopReason, remark: str, traceback: str | None) -> Outcome:
        if reason == "timeout":
            limit = self._config and self._config.timeout
            message = f"the job ran past its timeout of {limit:g}s{remark}"
            return self._outcome("timeout", EXIT_TIMEOUT, Failure("Timeout", message, traceback))
        failure = Failure(
            reason.name, f"the job was interrupted by {reason.name}{remark}", traceback
        )
        return self._outcome("interrupted", 128 + reason, failure)

    def _outcome(
        self, status: Status, exit_code: int, error: Failure | None, result: Json = None
    ) -> Outcome:
        return Outcome(
            status=status,
            result=result,
            exit_code=exit_code,
            error=error,
            name=self._config.name if self._config else None,
            seconds=round(time.monotonic() - self._started, 3),
            device=self._device,
            device_fallback=self._device_fallback,
            peak_gpu_memory=gpu_peak.peak(),
        )

    def _report_once(self, outcome: Outcome) -> int:
        with self._report_lock:
            if self._reported is None:
                self._reported = outcome
                self._report(outcome)
            return self._reported.exit_code

    def _give_up(self, why: str) -> None:
        stack = user_stack(sys._current_frames()[threading.main_thread().ident or 0])
        outcome = self._stop_outcome(
            self._watchdog.reason or signal.SIGINT,
            f"; {why}",
            f"The job was at (most recent call last):\n{stack}" if stack else None,
        )

        def last_words() -> None:
            self._report_once(outcome)
            if self._device is not None:
                af.configure(shutdown_timeout=0)
                shutdown.close(cancel=True)  # names the instructions that are stuck

        # On a thread of its own, as a full pipe or a lock that the job holds can block it.
        # If the report is out already, threads or exit handlers of the job are what remains.
        with contextlib.suppress(RuntimeError):  # no thread can start during interpreter exit
            for step, limit in ((self._save_trace, _TRACE_SECONDS), (last_words, _REPORT_SECONDS)):
                helper = threading.Thread(target=step, daemon=True)
                helper.start()
                helper.join(limit)
        os._exit((self._reported or outcome).exit_code)
