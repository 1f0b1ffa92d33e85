"""The steps of a replay that change its frame, and its copies. Compiled, they call only NumPy."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

_empty: Final[Any] = np.empty
_ndarray: Final[Any] = np.ndarray


def whole_frame(frame: list[Any]) -> tuple[Any, ...]:
    return (frame,)


def allocate_small(place: int, shape: Any, dtype: Any, frame: list[Any]) -> None:
    frame[place] = _empty(shape, dtype)


def view_on_cpu(
    place: int, base: int, shape: Any, start: Any, steps: Any, frame: list[Any]
) -> None:
    """The start and the steps count bytes."""
    array = frame[base]
    frame[place] = _ndarray(shape, array.dtype, array, start, steps)


def transpose(place: int, base: int, frame: list[Any]) -> None:
    frame[place] = frame[base].T


def forget(places: list[int], frame: list[Any]) -> None:
    for place in places:
        frame[place] = None


def copy(value: Any, out: Any) -> None:
    out[...] = value
