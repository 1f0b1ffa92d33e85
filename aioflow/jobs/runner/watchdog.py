"""Decides when a job must stop, and when to give up waiting for it.

Python runs signal handlers on the main thread, between bytecodes, and the job owns that thread.
So a thread of its own keeps the timeout and counts Ctrl-Cs. It learns of signals through
`signal.set_wakeup_fd`, which works even while the job is blocked in a C call.
"""

import contextlib
import math
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, TypeAlias

from aioflow._platform import name_this_thread
from aioflow.jobs.outcome import StopReason, after_grace, after_timeout

__all__ = ["Watchdog", "interrupt"]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Sent to the main thread to end a blocking call. Ignored by default, and jobs do not use it.
_WAKE_SIGNAL = signal.SIGURG
_RETRY_INTERVAL = 0.25
# A job's event loop may take over the wake-up descriptor. So our handler also writes each signal's
# number to the pipe, with this bit set to tell the two apart.
_FROM_HANDLER = 0x80
_LONGEST_WAIT = 86400.0  # poll() overflows on a timeout of weeks
_HANDLER_INTERVAL = 1.0  # between looks at SIGTERM's handler, as nothing announces a change

# Tries to cancel the job, on the main thread, and says whether that is done. Its argument is true
# once the job has had time to notice an earlier try.
Canceller: TypeAlias = Callable[[bool], bool]


def interrupt(overdue: bool) -> NoReturn:
    """Synchronous code gets `KeyboardInterrupt` for any stop, as libraries do not catch that."""
    raise KeyboardInterrupt


class Watchdog:
    """One for the life of the process. Attributes are written by the main thread unless noted."""

    def __init__(
        self,
        give_up: Callable[[str], None],
        handles_sigterm: Callable[[bool], None] | None = None,
        grace: float | None = None,
    ) -> None:
        """The functions are called on the watchdog's thread. `give_up(why)` must end the process.

        `handles_sigterm` is told soon after the job installs or removes its own handler.
        `grace` is the seconds from the stop to giving up, in place of the shutdown timeout.
        """
        self._handles_sigterm = handles_sigterm
        self.shutdown_timeout: Callable[[], float] = lambda: 5.0
        self._grace = grace
        self._give_up = give_up
        self._deadline = math.inf
        self._give_up_at = math.inf  # either thread
        self._stops: list[tuple[StopReason, float]] = []  # either thread appends; the first counts
        self._canceller: Canceller | None = None
        self._read_end, self._write_end = os.pipe()
        self._fork_state = threading.local()
        self._installed = False
        self._report_unraisable = sys.unraisablehook

    @property
    def reason(self) -> StopReason | None:
        return self._stops[0][0] if self._stops else None

    def start(self) -> None:
        os.set_blocking(self._write_end, False)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        for number in (*_STOP_SIGNALS, _WAKE_SIGNAL):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)  # blocked as a rank starts
        sys.unraisablehook = self._on_unraisable
        self._installed = True
        os.register_at_fork(
            before=self._block_signals,
            after_in_parent=self._unblock_signals,
            after_in_child=self._uninstall_in_child,
        )
        threading.Thread(target=self._watch, name="aioflow-watchdog", daemon=True).start()

    def set_timeout(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._wake(0)

    def postpone_giving_up(self, seconds: float) -> None:
        """Allow at least `seconds` more, for a step of shutdown that has its own time limit."""
        if self._stops:
            self._give_up_at = max(self._give_up_at, time.monotonic() + seconds)
            self._wake(0)

    @contextlib.contextmanager
    def cancelling(self, canceller: Canceller) -> Iterator[None]:
        """Within the block, a stop is delivered through `canceller`, once."""
        outer, self._canceller = self._canceller, canceller
        try:
            self._deliver()
            yield
        finally:
            self._canceller = None if self._stops else outer

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number != _WAKE_SIGNAL:
            self._stop(signal.Signals(number))
            self._wake(number | _FROM_HANDLER)
        self._deliver()

    def _on_unraisable(self, unraisable: Any) -> None:
        """Python discards an interrupt that is raised in a finalizer, so deliver it again."""
        if self._stops and unraisable.exc_type is KeyboardInterrupt:
            self._canceller = interrupt
        else:
            self._report_unraisable(unraisable)

    def _deliver(self) -> None:
        if self._stops and (canceller := self._canceller):
            overdue = time.monotonic() - self._stops[0][1] >= _RETRY_INTERVAL
            self._canceller = None  # stays so if it raises, so that clean-up is not interrupted
            if not canceller(overdue):
                self._canceller = canceller

    def _stop(self, reason: StopReason) -> None:
        if not self._stops:
            seconds = self.shutdown_timeout() if self._grace is None else self._grace
            self._give_up_at = time.monotonic() + seconds
            self._stops.append((reason, time.monotonic()))

    def _wake(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write_end, bytes([byte]))

    def _watch(self) -> None:
        name_this_thread("af-watchdog")
        received: Counter[int] = Counter()
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        reported = False
        while True:
            wait = self._deadline - time.monotonic()
            if self._handles_sigterm is not None:
                wait = min(wait, _HANDLER_INTERVAL)
                if reported != (signal.getsignal(signal.SIGTERM) != self._on_signal):
                    reported = not reported
                    self._handles_sigterm(reported)
            if self._stops:
                wait = min(self._give_up_at - time.monotonic(), _RETRY_INTERVAL)
            if poller.poll(1000 * min(max(wait, 0), _LONGEST_WAIT)):
                stops = [byte for byte in os.read(self._read_end, 256) if self._is_stop(byte)]
                received.update(stops)
                if not stops:
                    continue
                self._stop(signal.Signals(stops[0] & ~_FROM_HANDLER))
            if time.monotonic() >= self._deadline:
                self._stop("timeout")
            if not self._stops:
                continue

            ctrl_cs = max(received[signal.SIGINT], received[signal.SIGINT | _FROM_HANDLER])
            if ctrl_cs > (1 if self.reason == signal.SIGINT else 0):
                return self._give_up("Ctrl-C ended it before it had stopped")
            if time.monotonic() >= self._give_up_at:
                return self._give_up(f"gave up waiting for it to stop {self._limit()}")
            if self._canceller is not None:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)

    def _limit(self) -> str:
        if self._grace is None:
            return after_timeout(self.shutdown_timeout(), "AIOFLOW_SHUTDOWN_TIMEOUT")
        return after_grace(self._grace)

    def _is_stop(self, byte: int) -> bool:
        """False for a signal for which the job has installed its own handler."""
        number = byte & ~_FROM_HANDLER
        return number in _STOP_SIGNALS and (
            byte != number or signal.getsignal(number) == self._on_signal
        )

    # A forked child shares the pipe, so a SIGTERM meant for it would stop the job. Signals are
    # blocked across the fork, until the child has dropped our handlers and the descriptor.

    def _block_signals(self) -> None:
        self._fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def _unblock_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork_state.mask)

    def _uninstall_in_child(self) -> None:
        if self._installed:
            self._installed = False
            signal.set_wakeup_fd(-1)
            for number in (*_STOP_SIGNALS, _WAKE_SIGNAL):
                if signal.getsignal(number) == self._on_signal:
                    is_ctrl_c = number == signal.SIGINT
                    signal.signal(
                        number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL
                    )
        self._unblock_signals()
