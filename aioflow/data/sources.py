"""What a pipeline or a loader reads: an iterable or a generator function, async or not."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from aioflow.data.arguments import is_generator_function, name_of


class Nestable:
    """A pipeline or a loader, either of which may be the source of another."""

    _source: Source

    def _start_epoch(self, epoch: int) -> None:
        """A loader is about to read it for that epoch."""

    def _set_read_ahead(self, is_ahead: bool) -> None:
        """A pipeline is about to read it, or its loop has had every result."""

    def _is_unordered(self) -> bool:
        """Whether its own stages may give another order in another process."""
        return False


class Source:
    def __init__(self, given: Any) -> None:
        self.given = given
        self.name = name_of(given)
        self._sync = isinstance(given, Iterable) or inspect.isgeneratorfunction(given)
        self._async = isinstance(given, AsyncIterable) or inspect.isasyncgenfunction(given)
        self.is_iterable = self._sync or self._async
        self._used = False

    def reads_async(self, *, in_async_for: bool) -> bool:
        """One that can be read either way is read as its loop is."""
        return self._async and (in_async_for or not self._sync)

    def claim(self, owner: str) -> None:
        """A second pass over an iterator would lack what the first read ahead, or be empty."""
        if self._used and isinstance(self.given, (Iterator, AsyncIterator)):
            raise RuntimeError(
                f"{owner}: {self.name} is an iterator, which can be read only once; pass the "
                "generator function itself, a list, or an object whose __iter__ starts again"
            )
        self._used = True

    def start_epoch(self, epoch: int) -> None:
        if isinstance(self.given, Nestable):
            self.given._start_epoch(epoch)  # noqa: SLF001

    def set_read_ahead(self, is_ahead: bool) -> None:
        if isinstance(self.given, Nestable):
            self.given._set_read_ahead(is_ahead)  # noqa: SLF001

    def begin(self) -> Any:
        """The iterable for one pass."""
        return self.given() if is_generator_function(self.given) else self.given
