"""Runs one job in this process, from reading its config to reporting how it ended."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import aioflow as af
from aioflow._platform import frames_of_threads
from aioflow.devices import auto_fallback_reason
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig, load_config
from aioflow.jobs.failure import Failure, user_stack
from aioflow.jobs.outcome import EXIT_FAILED, EXIT_INVALID, Json, Outcome, StopReason, stopped
from aioflow.jobs.request import Request
from aioflow.jobs.runner import torchrun
from aioflow.jobs.runner.coroutines import run_coroutine
from aioflow.jobs.runner.entry import check_script, load_entry
from aioflow.jobs.runner.environment import apply_env
from aioflow.jobs.runner.results import to_json
from aioflow.jobs.runner.watchdog import Watchdog, interrupt
from aioflow.monitor import gpu_peak, identity
from aioflow.runtime import Placement, close_session, note_program_end, placement_or_alone

__all__ = ["JobRun", "Rank"]

_REPORT_SECONDS = 1.0  # time limit on reporting, after giving up on a job
_TRACE_SECONDS = 10.0  # the same for writing the trace


class Rank(NamedTuple):
    """What a run needs to be one rank of a job. Its supervisor then keeps the timeout."""

    placement: Placement
    launched_at: float  # by the wall clock, which machines share
    grace: float | None  # seconds, if the user has given it
    connect: Callable[[JobConfig], None]  # joins the others; called once the session has started
    begin: Callable[[], None]  # called just before the job is imported
    handles_sigterm: Callable[[bool], None]  # told whether the job has a handler of its own


class JobRun:
    """One run of a job. `report` is called once, with its outcome.

    `supervise` is offered the config first; if it returns an outcome, the job has run in other
    processes. The main thread writes the attributes, and the watchdog's thread only reads them.
    """

    def __init__(
        self,
        request: Request,
        report: Callable[[Outcome], None],
        *,
        supervise: Callable[[JobConfig], Outcome | None] = lambda config: None,
        rank: Rank | None = None,
    ) -> None:
        self._request, self._report, self._supervise, self._rank = request, report, supervise, rank
        self._trace = None if request.trace is None else af.trace_to(request.trace)
        self._report_lock = threading.RLock()  # guards _reported
        self._reported: Outcome | None = None
        handles_sigterm, grace = (rank.handles_sigterm, rank.grace) if rank else (None, None)
        self._watchdog = Watchdog(self._give_up, handles_sigterm, grace)
        self._started = time.monotonic()
        self._config: JobConfig | None = None
        self._device: str | None = None
        self._device_fallback: str | None = None

    def execute(self) -> int:
        """Returns the exit code."""
        pid, request = os.getpid(), self._request
        self._watchdog.start()
        result: Json = None
        error: BaseException | None = None
        try:
            with self._watchdog.cancelling(interrupt):
                config = self._config = load_config(
                    request.path,
                    request.overrides,
                    entry=request.entry,
                    argv=request.argv,
                    is_rank=self._is_rank(),
                    **request.options,
                )
                check_script(config)
                if supervised := self._supervise(config):
                    return supervised.exit_code
                self._prepare(config)
                result = self._run_entry(config, pid)
        except BaseException as raised:
            if os.getpid() != pid:
                raise  # a child that the job forked has no run to report
            error = raised

        # Read once, now: a timeout that passes during shutdown is not what ended the job.
        reason = self._watchdog.reason
        if reason is None and isinstance(error, KeyboardInterrupt):
            reason = signal.SIGINT
        if error is not None or reason is not None:
            self._watchdog.postpone_giving_up(self._watchdog.shutdown_timeout() + _REPORT_SECONDS)
            if self._rank is not None:  # at once: closing waits for the other ranks
                self._report_once(self._outcome(reason, error, result))
            close_session(cancel=True)
        outcome = self._outcome(reason, error, result)
        self._save_trace()
        return self._report_once(outcome)

    def _is_rank(self) -> bool:
        return self._rank is not None or placement_or_alone().world_size > 1

    def _outcome(
        self, reason: StopReason | None, error: BaseException | None, result: Json
    ) -> Outcome:
        if reason is not None:
            expected = isinstance(error, KeyboardInterrupt | asyncio.CancelledError | SystemExit)
            clean_up = None if error is None or expected else Failure.of(error).traceback
            return self._stopped(reason, "", clean_up)
        if isinstance(error, ConfigError):
            failure = Failure("ConfigError", str(error))
            return self._with_details(
                Outcome(status="invalid", exit_code=EXIT_INVALID, error=failure)
            )
        if error is not None:
            failure = Failure.of(error)
            return self._with_details(
                Outcome(status="failed", exit_code=EXIT_FAILED, error=failure)
            )
        return self._with_details(Outcome(status="ok", exit_code=0, result=result))

    def _save_trace(self) -> None:
        if self._trace is not None:
            self._trace.save_or_warn()

    def _prepare(self, config: JobConfig) -> None:
        apply_env(config, self._rank.placement if self._rank else None)
        # Not for every config: LOCAL_RANK makes other libraries expect a distributed job.
        wanted = config.path is None or config.locations.keys() & {"ranks", "master_port"}
        if self._rank is None and wanted:
            os.environ.update(torchrun.job_variables(config) | torchrun.rank_variables(Placement()))
        identity.set_name(config.name)
        gpu_peak.watch()
        environment = Location("environment")
        try:
            session = af.session()
        except ValueError as error:
            in_config = any(name in str(error) for name in config.env)
            raise ConfigError(
                config.locations["env"] if in_config else environment, str(error)
            ) from None
        self._watchdog.shutdown_timeout = lambda: session.options.shutdown_timeout
        if self._rank is not None:
            self._rank.connect(config)
        try:
            if config.device is not None:
                af.configure(device=config.device)
            self._device = str(af.default_device())
        except (ValueError, af.DeviceUnavailable) as error:
            cause = str(error).removeprefix("configure: ")
            raise ConfigError(config.locations.get("device", environment), cause) from None
        self._device_fallback = auto_fallback_reason()
        if self._trace is not None:
            try:
                # A rank's trace counts from the launch, so that all ranks' times line up.
                self._trace.start(max(time.time() - self._rank.launched_at, 0) if self._rank else 0)
            except OSError as error:
                cause = f"cannot write {self._trace.path}: {error.strerror}"
                raise ConfigError(Location("--trace"), cause) from None

    def _run_entry(self, config: JobConfig, pid: int) -> Json:
        self._started = time.monotonic()
        if self._rank is not None:
            self._rank.begin()
        elif config.timeout is not None:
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
        note_program_end()
        af.synchronize()
        return result

    def _stopped(self, reason: StopReason, remark: str, traceback: str | None) -> Outcome:
        timeout = self._config.timeout if self._config else None
        return self._with_details(stopped(reason, timeout, remark, traceback))

    def _with_details(self, outcome: Outcome) -> Outcome:
        return dataclasses.replace(
            outcome,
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
        """Report where the job is stuck, and end the process. Runs on the watchdog's thread."""
        stack = user_stack(frames_of_threads()[threading.main_thread().ident or 0])
        outcome = self._stopped(
            self._watchdog.reason or signal.SIGINT,
            f"; {why}",
            f"The job was at (most recent call last):\n{stack}" if stack else None,
        )

        def report_and_close() -> None:
            self._report_once(outcome)
            if self._reported is not outcome:
                with contextlib.suppress(OSError):
                    os.write(2, f"aioflow: the job was still exiting; {why}\n".encode())
            if self._device is not None:
                af.configure(shutdown_timeout=0)
                close_session(cancel=True)  # names the instructions that are stuck

        # Each step gets a thread and a time limit, as a full pipe or a lock that the job holds can
        # block it. The outcome may be out already, if the job's threads or exit handlers are stuck.
        with contextlib.suppress(RuntimeError):  # no thread can start during interpreter exit
            for step, limit in (
                (self._save_trace, _TRACE_SECONDS),
                (report_and_close, _REPORT_SECONDS),
            ):
                helper = threading.Thread(target=step, daemon=True)
                helper.start()
                helper.join(limit)
        os._exit((self._reported or outcome).exit_code)
