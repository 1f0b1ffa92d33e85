"""Tells the kinds of dataset apart."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

from aioflow.data.feed import Feed
from aioflow.data.readers import AsyncReader, IterableReader, Reader
from aioflow.runtime import type_name


class Dataset:
    def __init__(self, given: Any) -> None:
        _refuse_mistakes(given)
        self.given = given
        function = given.func if isinstance(given, partial) else given
        self._is_function = inspect.isgeneratorfunction(given) or inspect.isasyncgenfunction(given)
        has_name = self._is_function or inspect.isgenerator(given) or inspect.isasyncgen(given)
        self.name: str = (function if has_name else type(given)).__name__
        self.indexable = _is_indexable(given)
        self._sync = isinstance(given, Iterable) or inspect.isgeneratorfunction(given)
        self._async = isinstance(given, AsyncIterable) or inspect.isasyncgenfunction(given)
        self._used = False
        if not (self.indexable or self._sync or self._async):
            raise TypeError(
                "Loader: a dataset has __len__ and __getitem__, is an iterable or an async "
                f"iterable, or is a generator function; got {type_name(given)}"
            )

    def length(self) -> int:
        if not isinstance(self.given, Sized):
            raise TypeError(f"Loader: {self.name} has no length, so its loader has none")
        return len(self.given)

    def reads_async(self, *, in_async_for: bool) -> bool:
        return not self.indexable and self._async and (in_async_for or not self._sync)

    def claim(self) -> None:
        """A second pass over an iterator would lack what the first read ahead, or be empty."""
        if self._used and not self.indexable and isinstance(self.given, (Iterator, AsyncIterator)):
            raise RuntimeError(
                f"Loader: {self.name} is an iterator, which can be read only once; pass the "
                "generator function itself, or an object whose __iter__ starts again"
            )
        self._used = True

    def new_reader(self, feed: Feed, *, in_async_for: bool) -> Reader:
        if self.indexable:
            return Reader(feed)
        begin = self.given if self._is_function else lambda: self.given
        if self.reads_async(in_async_for=in_async_for):
            return AsyncReader(feed, begin, own_loop=not in_async_for)
        return IterableReader(feed, begin)


def _is_indexable(given: Any) -> bool:
    # Torch's iterable datasets inherit a `__getitem__` that only raises.
    if isinstance(given, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        return False
    return isinstance(given, Sized) and hasattr(type(given), "__getitem__")


def _refuse_mistakes(given: Any) -> None:
    if isinstance(given, (str, bytes, os.PathLike)):
        raise TypeError(
            "Loader: the dataset is a path or text; pass a list of files, with a `transform` that "
            "reads one"
        )
    if isinstance(given, type):
        raise TypeError(f"Loader: {given.__name__} is a class; pass an instance of it")
    if isinstance(given, Mapping) and given and 0 not in given:
        raise TypeError(
            "Loader: a mapping is a dataset only if its keys are 0, 1, 2 and so on; for columns, "
            "pass range(n) with a `transform` that picks a row"
        )
    if _is_indexable(given) and inspect.iscoroutinefunction(type(given).__getitem__):
        raise TypeError("Loader: __getitem__ cannot be async; write __aiter__ instead")
