"""The small steps that `lowering` puts between kernels. They are here to be compiled by mypyc."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

_empty: Final[Any] = np.empty
_ndarray: Final[Any] = np.ndarray


def whole_frame(frame: list[Any]) -> tuple[Any, ...]:
    return (frame,)


def allocate_small(register: int, shape: Any, dtype: Any, frame: list[Any]) -> None:
    frame[register] = _empty(shape, dtype)


def view_on_cpu(
    register: int, base: int, shape: Any, start: Any, strides: Any, frame: list[Any]
) -> None:
    """`start` and `strides` count bytes."""
    array = frame[base]
    frame[register] = _ndarray(shape, array.dtype, array, start, strides)


def transpose(register: int, base: int, frame: list[Any]) -> None:
    frame[register] = frame[base].T


def clear(registers: list[int], frame: list[Any]) -> None:
    for register in registers:
        frame[register] = None


def copy(value: Any, out: Any) -> None:
    out[...] = value
