"""Decides when a job must stop, and when to give up waiting for it.

Python runs signal handlers on the main thread, between bytecodes, and the job owns that thread.
So the clock and the count of Ctrl-Cs are kept by a thread of their own, which hears of signals
through the wake-up descriptor even while the job is deep in a C call.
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
from aioflow.jobs.outcome import StopReason

__all__ = ["Watchdog", "interrupt"]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Breaks the main thread out of a blocking call. Ignored by default, and jobs leave it alone.
_NUDGE = signal.SIGURG
_NUDGE_INTERVAL = 0.25
# Marks bytes from our handler, the only source once a job's loop has taken the descriptor.
_FROM_HANDLER = 0x80
_LONGEST_WAIT = 86400.0  # poll() overflows on a timeout of weeks

# Tries to cancel the job, on the main thread, and says whether that is done. Its argument is true
# once the job has had time to notice an earlier try.
Canceller: TypeAlias = Callable[[bool], bool]


def interrupt(overdue: bool) -> NoReturn:
    """Plain code gets `KeyboardInterrupt` whatever the cause: every library lets that one out."""
    raise KeyboardInterrupt


class Watchdog:
    """One for the life of the process. Attributes are written by the main thread unless noted."""

    def __init__(self, give_up: Callable[[str], None]) -> None:
        """`give_up(why)` is called on the watchdog's thread, and must end the process."""
        self.patience: Callable[[], float] = lambda: 5.0  # seconds from the stop to giving up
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
        for number in (*_STOP_SIGNALS, _NUDGE):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)  # a rank starts with them held
        sys.unraisablehook = self._on_unraisable
        self._installed = True
        os.register_at_fork(
            before=self._hold_signals,
            after_in_parent=self._release_signals,
            after_in_child=self._leave_child_alone,
        )
        threading.Thread(target=self._watch, name="aioflow-watchdog", daemon=True).start()

    def set_timeout(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._wake(0)

    def postpone_giving_up(self, seconds: float) -> None:
        """For a step that keeps a time limit of its own."""
        if self._stops:
            self._give_up_at = time.monotonic() + seconds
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
        if number != _NUDGE:
            self._stop(signal.Signals(number))
            self._wake(number | _FROM_HANDLER)
        self._deliver()

    def _on_unraisable(self, unraisable: Any) -> None:
        """An interrupt that lands in a finalizer is discarded, so the next nudge repeats it."""
        if self._stops and unraisable.exc_type is KeyboardInterrupt:
            self._canceller = interrupt
        else:
            self._report_unraisable(unraisable)

    def _deliver(self) -> None:
        if self._stops and (canceller := self._canceller):
            overdue = time.monotonic() - self._stops[0][1] >= _NUDGE_INTERVAL
            self._canceller = None  # stays so if it raises, so that clean-up is not interrupted
            if not canceller(overdue):
                self._canceller = canceller

    def _stop(self, reason: StopReason) -> None:
        if not self._stops:
            self._give_up_at = time.monotonic() + self.patience()
            self._stops.append((reason, time.monotonic()))

    def _wake(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write_end, bytes([byte]))

    def _watch(self) -> None:
        name_this_thread("af-watchdog")
        heard: Counter[int] = Counter()
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        while True:
            wait = self._deadline - time.monotonic()
            if self._stops:
                wait = min(self._give_up_at - time.monotonic(), _NUDGE_INTERVAL)
            if poller.poll(1000 * min(max(wait, 0), _LONGEST_WAIT)):
                stops = [byte for byte in os.read(self._read_end, 256) if self._is_stop(byte)]
                heard.update(stops)
                if not stops:
                    continue
                self._stop(signal.Signals(stops[0] & ~_FROM_HANDLER))
            if time.monotonic() >= self._deadline:
                self._stop("timeout")
            if not self._stops:
                continue

            ctrl_cs = max(heard[signal.SIGINT], heard[signal.SIGINT | _FROM_HANDLER])
            if ctrl_cs > (1 if self.reason == signal.SIGINT else 0):
                return self._give_up("Ctrl-C ended it before it had stopped")
            if time.monotonic() >= self._give_up_at:
                return self._give_up(f"gave up waiting for it to stop after {self.patience():g}s")
            if self._canceller is not None:
                signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)

    def _is_stop(self, byte: int) -> bool:
        """A signal for which the job has installed its own handler is the job's business."""
        number = byte & ~_FROM_HANDLER
        return number in _STOP_SIGNALS and (
            byte != number or signal.getsignal(number) == self._on_signal
        )

    # A forked child shares the pipe, so a SIGTERM meant for it would stop the job. Signals are
    # held across the fork until the child has let go.

    def _hold_signals(self) -> None:
        self._fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def _release_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork_state.mask)

    def _leave_child_alone(self) -> None:
        if self._installed:
            self._installed = False
            signal.set_wakeup_fd(-1)
            for number in (*_STOP_SIGNALS, _NUDGE):
                if signal.getsignal(number) == self._on_signal:
                    is_ctrl_c = number == signal.SIGINT
                    signal.signal(
                        number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL
                    )
        self._release_signals()
