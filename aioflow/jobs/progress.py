"""`af.progress`: counts a job's steps, for whichever display is installed.

Progress goes to stderr as plain lines unless the command line installs another `Display`.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from typing import Any, Generic, Protocol, Self, TypeVar, overload

from aioflow.jobs.text import printable, shorten

__all__ = ["Display", "PlainLines", "Progress", "progress", "set_display"]

T = TypeVar("T")


class Display(Protocol):
    """Called on whichever thread drives the progress. `changed` must be cheap."""

    def opened(self, bar: "Progress[Any]") -> None: ...
    def changed(self, bar: "Progress[Any]") -> None: ...
    def closed(self, bar: "Progress[Any]") -> None: ...


class Progress(Generic[T]):
    """A count of finished steps, made by `progress`. Any thread may advance it."""

    def __init__(
        self, items: Iterable[T] | AsyncIterable[T] | None, total: float | None, label: str
    ) -> None:
        self.label = label
        self.total = total
        self._items = items
        self._started = time.monotonic()
        self._display = _display
        self._lock = threading.Lock()  # guards writes to the three below
        self.completed: float = 0
        self._metrics: dict[str, object] = {}  # replaced whole, so readers need no lock
        self._open = True
        self._display.opened(self)

    def advance(self, steps: float = 1, /, **metrics: object) -> None:
        """Count `steps` more as done, and show `metrics` beside the count."""
        with self._lock:
            self.completed += steps
            if metrics:
                self._metrics = self._metrics | metrics
        if self._open:
            self._display.changed(self)

    def show(self, /, **metrics: object) -> None:
        """Show `metrics`, such as `loss=0.25`, until they are given again."""
        self.advance(0, **metrics)

    def close(self) -> None:
        """Show the final state. The end of a `with` block or of a loop does this."""
        with self._lock:
            was_open, self._open = self._open, False
        if was_open:
            self._display.closed(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[T]:
        with self:
            if not isinstance(self._items, Iterable):
                raise TypeError("progress: `for` needs items that are iterable")
            for item in self._items:
                yield item
                self.advance()

    async def __aiter__(self) -> AsyncIterator[T]:
        with self:
            if not isinstance(self._items, AsyncIterable):
                raise TypeError("progress: `async for` needs items that are async iterable")
            async for item in self._items:
                yield item
                self.advance()

    def __str__(self) -> str:
        """The count, the time and the metrics: `5/20 (25%) 1.2s loss=0.25`."""
        count = f"{self.completed:.12g}"
        if self.total is not None:
            count += f"/{self.total:.12g}"
        if self.total:
            count += f" ({self.completed / self.total:.0%})"
        metrics = [f"{name}={_format_metric(value)}" for name, value in self._metrics.items()]
        elapsed = f"{time.monotonic() - self._started:.1f}s"
        return printable(" ".join([count, elapsed, *metrics]), one_line=True)


@overload
def progress(*, total: float | None = None, label: str = "progress") -> Progress[None]: ...
@overload
def progress(
    items: Iterable[T] | AsyncIterable[T], /, *, total: float | None = None, label: str = "progress"
) -> Progress[T]: ...
def progress(
    items: Iterable[T] | AsyncIterable[T] | None = None,
    /,
    *,
    total: float | None = None,
    label: str = "progress",
) -> Progress[Any]:
    """Report progress over `items`, or by hand with `.advance()`.

        for batch in af.progress(batches, label="train"): ...

        with af.progress(total=epochs, label="train") as bar:
            bar.advance(loss=0.25)

    `total` defaults to the length of `items`, if they have one. The bar has `completed`, `total`
    and `label`, `show(**metrics)` to update metrics without counting a step, and `close()`.
    """
    if isinstance(items, int | float):
        raise TypeError(f"progress: pass a number of steps as total={items}")
    if total is None and isinstance(items, Sized):
        with contextlib.suppress(TypeError):  # loaders over streams have a __len__ that raises
            total = len(items)
    if total is not None and not total >= 0:
        raise ValueError(f"progress: total must be 0 or more, not {total}")
    return Progress(items, total, printable(str(label), one_line=True))


def _format_metric(value: Any) -> str:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    return f"{value:.4g}" if isinstance(value, float) else shorten(str(value))


class PlainLines:
    """A line on stderr at the start, at the end, and at most every `interval` seconds between."""

    def __init__(self, interval: float = 2.0) -> None:
        self._interval = interval
        self._next_line_at: dict[int, float] = {}  # by id; a race costs one extra line

    def opened(self, bar: Progress[Any]) -> None:
        self._write(bar)

    def changed(self, bar: Progress[Any]) -> None:
        if time.monotonic() >= self._next_line_at.get(id(bar), 0):
            self._write(bar)

    def closed(self, bar: Progress[Any]) -> None:
        self._write(bar)
        self._next_line_at.pop(id(bar), None)

    def _write(self, bar: Progress[Any]) -> None:
        self._next_line_at[id(bar)] = time.monotonic() + self._interval
        line = f"{bar.label}: {bar}\n"
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not fail the job
            print(line, end="", file=sys.stderr, flush=True)


_display: Display = PlainLines()


def set_display(display: Display) -> None:
    """Send progress that starts from now on to `display`."""
    global _display
    _display = display


# A display may own a thread and locks, which do not survive a fork.
os.register_at_fork(after_in_child=lambda: set_display(PlainLines()))
