"""The terminal side of `aioflow top`: redrawing, and the key that quits."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.live import Live

from aioflow.monitor.client.history import History
from aioflow_cli.views.monitor.cells import Record, output
from aioflow_cli.views.monitor.top import render

__all__ = ["watch"]

_STDIN = 0


def watch(next_report: Callable[[], Record], interval: float) -> None:
    console, history = output(), History()
    report = next_report()
    history.add(report)
    if not (sys.stdout.isatty() and console.is_interactive):
        console.print(render(report, history))
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    live = Live(console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), _keyboard() as keys, live:
        while True:
            live.update(render(report, history, console.height), refresh=True)
            if _quits_within(interval, keys):
                return
            report = next_report()
            history.add(report)


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptors to watch, set to give each key at once and without an echo."""
    if not os.isatty(_STDIN):
        yield []
        return
    saved = termios.tcgetattr(_STDIN)
    try:
        tty.setcbreak(_STDIN)
        yield [_STDIN]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(_STDIN, termios.TCSANOW, saved)


def _quits_within(seconds: float, keys: list[int]) -> bool:
    deadline = time.monotonic() + seconds
    while select.select(keys, [], [], max(deadline - time.monotonic(), 0))[0]:
        try:
            pressed = os.read(_STDIN, 64)
        except OSError:
            return True
        if not pressed or b"q" in pressed.lower():
            return True
    return False
