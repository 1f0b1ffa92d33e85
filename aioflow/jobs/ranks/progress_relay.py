"""The ranks' progress bars, carried to the terminal that the supervisor has."""

import threading
import time
from collections.abc import Callable
from typing import Any

from aioflow.jobs.progress import Progress

__all__ = ["BarMirror", "BarSender", "RankBar"]

BarState = tuple[int, str, float | None, float, str]  # id, label, total, completed, text

_INTERVAL = 0.125


class BarSender:
    """A rank's display. A thread sends the open bars, so advancing one costs the job nothing."""

    def __init__(self, send: Callable[[list[BarState]], None]) -> None:
        self._send = send
        self._lock = threading.RLock()  # guards the two below, and keeps the sending in order
        self._open: tuple[Progress[Any], ...] = ()
        self._ticking = False

    def opened(self, bar: Progress[Any]) -> None:
        with self._lock:
            self._open += (bar,)
            if not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, name="aioflow-progress", daemon=True).start()

    def changed(self, bar: Progress[Any]) -> None:
        pass

    def closed(self, bar: Progress[Any]) -> None:
        with self._lock:
            self._send_open()  # its final state
            self._open = tuple(other for other in self._open if other is not bar)
            self._send_open()

    def _tick(self) -> None:
        while True:
            with self._lock:
                if not self._open:
                    self._ticking = False
                    return
                self._send_open()
            time.sleep(_INTERVAL)

    def _send_open(self) -> None:
        self._send([_state(bar) for bar in self._open])


def _state(bar: Progress[Any]) -> BarState:
    total = None if bar.total is None else float(bar.total)
    return id(bar), bar.label, total, float(bar.completed), str(bar)


class RankBar(Progress[None]):
    """The supervisor's copy of a rank's bar."""

    text = ""
    was_last = False  # it has closed, and its rank has no other open

    def __str__(self) -> str:
        return self.text


class BarMirror:
    """Keeps a bar on this process's display for each one that a rank has open."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._copies: dict[int, RankBar] = {}

    def show(self, states: list[BarState]) -> None:
        for key, label, total, completed, text in states:
            if key not in self._copies:
                self._copies[key] = RankBar(None, total, self._tag + label)
            copy = self._copies[key]
            copy.total, copy.completed, copy.text = total, completed, text
        for key in self._copies.keys() - {state[0] for state in states}:
            copy = self._copies.pop(key)
            copy.was_last = not self._copies
            copy.close()
