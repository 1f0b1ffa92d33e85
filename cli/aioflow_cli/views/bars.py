"""Progress bars for a terminal."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from aioflow.jobs.progress import Progress
from aioflow.jobs.ranks.progress_relay import RankBar
from aioflow.jobs.text import shorten

__all__ = ["Bars"]


class Bars:
    """Redraws the open bars from rich's thread, so that advancing one costs the job nothing."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._pid = os.getpid()
        self._lock = threading.RLock()  # guards writes to the two below
        self._open: tuple[Progress[Any], ...] = ()
        self._live: Live | None = None
        os.register_at_fork(after_in_child=self._restore_streams)

    def opened(self, bar: Progress[Any]) -> None:
        with self._lock:
            self._open += (bar,)
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    get_renderable=lambda: self._table(self._open),
                    refresh_per_second=8,
                    # Prints go above the bars, unless they are meant for a file or a pipe.
                    redirect_stdout=os.isatty(1),
                )
                self._live.start(refresh=True)

    def changed(self, bar: Progress[Any]) -> None:
        pass

    def closed(self, bar: Progress[Any]) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._open == (bar,):
                self.stop()
            self._open = tuple(other for other in self._open if other is not bar)
            if self._live is not None and isinstance(bar, RankBar) and bar.was_last:
                self._console.print(self._table([bar]))  # it stays, as it would for one rank

    def print_above(self, lines: bytes) -> bool:
        """Print another process's output above the bars; False if there are none."""
        with self._lock:
            if self._live is not None:
                text = lines.decode(self._console.encoding, "replace").replace("\r\n", "\n")
                self._console.print(Text.from_ansi(text.rstrip("\r\n")))
            return self._live is not None

    def stop(self) -> None:
        """Leave the last picture on the screen, and give the terminal back."""
        with self._lock:
            if self._live is not None:
                self._live.stop()
            self._live, self._open = None, ()

    def _restore_streams(self) -> None:
        """A forked child must not print through a console whose lock the parent may have held."""
        sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
        sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    def _table(self, bars: Iterable[Progress[Any]]) -> Table:
        width = self._console.width
        table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(), padding=(0, 1))
        for bar in bars:
            table.add_row(
                Text(shorten(bar.label, max(width // 4, 8)), style="bold"),
                ProgressBar(bar.total, bar.completed, width=min(width // 4, 40)),
                Text(str(bar), no_wrap=False, overflow="fold"),
            )
        return table
