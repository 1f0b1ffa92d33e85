"""What `@af.batched` was told, checked where it was written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from numbers import Integral, Real
from typing import Any

from aioflow.runtime import Stream, type_name


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    max_size: int
    max_wait: float
    max_queue: int | None
    key: Callable[[Any], Hashable] | None
    sizes: tuple[int, ...]  # to pad to, rising; empty for no padding
    retry: bool
    stream: Stream | None

    def padded(self, items: list[Any]) -> list[Any]:
        size = next((size for size in self.sizes if size >= len(items)), len(items))
        return items + items[-1:] * (size - len(items))


def checked(
    max_size: Any, max_wait: Any, max_queue: Any, key: Any, pad_to: Any, retry: Any, stream: Any
) -> Settings:
    max_size = _count("max_size", max_size)
    if isinstance(max_wait, bool) or not isinstance(max_wait, Real):
        raise TypeError(f"batched: max_wait must be a number of seconds, not {max_wait!r}")
    if not float(max_wait) >= 0:
        raise ValueError(f"batched: max_wait must be 0 or more, not {max_wait!r}")
    if key is not None and not callable(key):
        raise TypeError(f"batched: key must be a function of one item, not {key!r}")
    if not isinstance(retry, bool):
        raise TypeError(f"batched: retry must be True or False, not {retry!r}")
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"batched: stream must be an af.Stream, not {type_name(stream)}")
    max_queue = None if max_queue is None else _count("max_queue", max_queue)
    sizes = () if pad_to is None else _sizes(pad_to, max_size)
    return Settings(max_size, float(max_wait), max_queue, key, sizes, retry, stream)


def _sizes(pad_to: Any, max_size: int) -> tuple[int, ...]:
    if isinstance(pad_to, str) or not isinstance(pad_to, Iterable):
        raise TypeError(f"batched: pad_to must list batch sizes, as in (1, 8, 32), not {pad_to!r}")
    sizes = sorted({max_size, *(_count("a size in pad_to", size) for size in pad_to)})
    if sizes[-1] > max_size:
        raise ValueError(f"batched: pad_to has {sizes[-1]}, but max_size is {max_size}")
    return tuple(sizes)


def _count(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"batched: {what} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"batched: {what} must be at least 1, not {value}")
    return int(value)
