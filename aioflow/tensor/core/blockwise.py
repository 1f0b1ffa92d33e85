"""Runs several CPU ops on one block after another, so that their results meet in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter, length_hint
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import get_options, parallel_for
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.table import UFUNCS

BLOCK_ELEMENTS = 1 << 16  # of four bytes
_PIECES_PER_CORE = 12
_SLOW_CALL = 0.002  # winning the GIL from a busy thread takes 5 ms


class _Partials(NamedTuple):
    """A reduction across blocks: each leaves its own result, and `finish` joins them."""

    shape: Shape
    dtype: DType
    finish: Callable[[Array, Array], object]
    along_cut: bool


class Blockwise:
    """Calls on numbered places, to run on each block of `shape`. Once built, any thread may run it.

    Threads take turns at the GIL between the calls, so all that can be is worked out beforehand.
    A block is a stretch of one axis, with all of the later axes. It depends on the shape alone.
    """

    def __init__(self, shape: Shape, itemsize: int, *, whole_rows: bool = False) -> None:
        self._shape = shape
        elements = BLOCK_ELEMENTS * 4 // max(itemsize, 4)
        axes = range(len(shape) - whole_rows)
        self._axis = next((a for a in axes if math.prod(shape[a + 1 :]) <= elements), axes[-1])
        length = shape[self._axis]
        blocks = -(-length // max(elements // math.prod(shape[self._axis + 1 :]), 1))
        self._length = -(-length // blocks)
        self._places: list[Any] = []
        self._arrays: list[tuple[int, Shape, _Partials | None]] = []
        self._scratch: dict[int, tuple[Shape, DType]] = {}
        self._released: list[int] = []
        self._calls: list[tuple[Callable[..., object], Callable[[list[Any]], Any]]] = []
        self._notes: list[Callable[[BaseException], object] | None] = []

    def constant(self, value: Any) -> int:
        self._places.append(value)
        return len(self._places) - 1

    def array(self, shape: Shape) -> int:
        """The place of the next argument of `run`, which broadcasts to the whole shape."""
        padded = (1,) * (len(self._shape) - len(shape)) + shape
        self._arrays.append((self.constant(None), padded, None))
        return self._arrays[-1][0]

    def cuts(self, axes: Shape) -> bool:
        return any(axis <= self._axis for axis in axes)

    def partials(
        self, kept: Shape, axes: Shape, finish: Callable[[Array, Array], object], dtype: Any
    ) -> int:
        """`array` for the result of a reduction over `axes`, some of which blocks cut."""
        at = self._axis
        length = -(-self._shape[at] // self._length) if at in axes else self._shape[at]
        shape = (*self._shape[:at], length, *kept[at + 1 :])
        partials = _Partials(shape, dtype, finish, at in axes)
        self._arrays.append((self.constant(None), kept, partials))
        return self._arrays[-1][0]

    def scratch(self, shape: Shape, dtype: DType) -> int:
        """The place of a result that exists only a block at a time."""
        wanted = shape[self._axis + 1 :], dtype
        for place in reversed(self._released):
            if self._scratch[place] == wanted:
                self._released.remove(place)
                return place
        place = self.constant(None)
        self._scratch[place] = wanted
        return place

    def release(self, place: int) -> None:
        self._released.append(place)

    def call(
        self,
        function: Callable[..., object],
        places: Sequence[int],
        note: Callable[[BaseException], object] | None = None,
    ) -> None:
        """`note` is shown any error that `function` raises."""
        self._calls.append((function, itemgetter(*places)))
        self._notes.append(note)

    def run(self, *arrays: Array) -> None:
        at, template = self._axis, self._places.copy()
        lead = self._shape[: at + 1]
        sliced: list[tuple[int, Array]] = []
        stacked: list[tuple[int, Array]] = []
        unfinished = []
        for (place, shape, partials), array in zip(self._arrays, arrays, strict=True):
            array = array if array.shape == shape else array.reshape(shape)
            if partials is not None:
                parts = CPU._empty(partials.shape, partials.dtype)
                unfinished.append((partials.finish, parts, array))
                (stacked if partials.along_cut else sliced).append((place, parts))
            elif shape[: at + 1] == lead:
                sliced.append((place, array))
            elif math.prod(shape[: at + 1]) == 1:
                template[place] = array
            else:
                sliced.append((place, np.broadcast_to(array, lead + shape[at + 1 :])))
        pieces = self._pieces()
        spare: list[tuple[list[Any], dict[int, Array]]] = []
        shared_length = [self._length]

        def piece(index: int) -> None:
            outer, start, end = pieces[index]
            try:
                places, scratch = spare.pop()
            except IndexError:
                places, scratch = template.copy(), {}
            length = 0
            while start < end:
                began, stop = monotonic(), min(start + shared_length[0], end)
                part = (*outer, slice(start, stop))
                for place, array in sliced:
                    places[place] = array[part]
                for place, array in stacked:
                    number = start // self._length
                    places[place] = array[(*outer, slice(number, number + 1))]
                if stop - start != length:
                    length = stop - start
                    self._fit_scratch(places, scratch, length)
                self._run_block(places)
                start = stop
                # Every call must win the GIL back, so against a busy thread make fewer.
                if monotonic() - began > _SLOW_CALL * len(self._calls) and not stacked:
                    shared_length[0] = min(4 * shared_length[0], lead[-1])
            spare.append((places, scratch))

        parallel_for(piece, len(pieces))
        for finish, parts, out in unfinished:
            finish(parts, out)

    def _run_block(self, places: list[Any]) -> None:
        calls = iter(self._calls)
        try:
            for function, pick in calls:
                function(*pick(places))
        except Exception as error:
            if (note := self._notes[-1 - length_hint(calls)]) is not None:
                note(error)
            raise

    def _fit_scratch(self, places: list[Any], scratch: dict[int, Array], length: int) -> None:
        at = self._axis
        for place, (tail, dtype) in self._scratch.items():
            if place not in scratch or scratch[place].shape[at] < length:
                scratch[place] = CPU._empty((*[1] * at, max(length, self._length), *tail), dtype)
            places[place] = scratch[place][(*[slice(None)] * at, slice(length))]

    def _pieces(self) -> list[tuple[tuple[slice, ...], int, int]]:
        """Runs of whole blocks: the indices before the axis that is cut, a start and an end."""
        *outer, length = self._shape[: self._axis + 1]
        runs = max(_PIECES_PER_CORE * get_options().cores // math.prod(outer), 1)
        step = -(-length // (runs * self._length)) * self._length
        return [
            (index, start, min(start + step, length))
            for index in itertools.product(*[[slice(i, i + 1) for i in range(n)] for n in outer])
            for start in range(0, length, step)
        ]


def direct_call(op: Op, params: dict[str, Any]) -> Callable[..., object]:
    """An elementwise op as a function of its inputs followed by its result."""
    ufunc = UFUNCS.get(op.name)
    if ufunc is None or op.original is not None or op.name == "nextafter":
        return lambda *arrays: op.compute(CPU, arrays[-1], *arrays[:-1], **params)
    if op.name in ("maximum", "minimum"):  # these want `out` by name
        return lambda left, right, out: ufunc(left, right, out=out)
    return ufunc
