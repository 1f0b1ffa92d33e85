"""LLVM source for the product of a few float32 rows with a large matrix, and for float casts.

The matrix is read once, in the dtype that it has, and is widened in registers. Each result is
summed in one fixed order, whatever the number of rows or threads.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from aioflow.devices.dtypes import DType, is_bfloat16

Integer = str | int  # a value's name, or a constant

_FLOAT32 = np.dtype(np.float32)
# A tile is 12 vectors, which with their other operands fill the 16 registers of AVX2.
_TILE_ROWS, _TILE_COLUMNS = 4, 3  # of sums, where the matrix's columns are contiguous
_TILE_DEPTH, TILE_VECTORS = 6, 2  # of the matrix, where its rows are
_CACHE_LINE = 64


def product(dtype: DType, lanes: int) -> str:
    """`out = x @ matrix`, for shapes (rows, depth) and (depth, columns).

    `x` is row-major float32, and the rows of `out` are contiguous float32. Threads share the work
    by taking `chunk` columns at a time from the counter `next`. Strides are in elements.
    - With `by_column`, the matrix's columns are contiguous and `depth` is at least `lanes`.
    - Otherwise its rows are, `out` starts as zeros, and `columns` and `chunk` are multiples of
      `TILE_VECTORS * lanes`.
    """
    code = _Function(lanes)
    code.line("br label %claim")
    code.start("claim")
    first = code.value("atomicrmw add ptr %next, i64 %chunk monotonic")
    with code.when(code.value(f"icmp slt i64 {first}, %columns")):
        end = code.least(code.add(first, "%chunk"), "%columns")
        with code.when(code.value("icmp ne i64 %by_column, 0")):
            _by_column(code, dtype, first, end)
        with code.when(code.value("icmp eq i64 %by_column, 0")):
            _by_row(code, dtype, first, end)
        code.line("br label %claim")
        code.start(code.name("unreachable"))
    numbers = "by_column rows depth columns stride out_stride chunk"
    return code.text(numbers.split(), ["x", "matrix", "out", "next"])


def cast(source: DType, target: DType, lanes: int) -> str:
    """Copies between float32 and a 16-bit float, for contiguous rows at least `lanes` long."""
    code = _Function(lanes)
    last = code.add("%columns", -lanes)
    with code.loop(0, "%rows", 1) as (row, _):
        origin = code.offset("%source", source, code.times(row, "%source_stride"))
        place = code.offset("%target", target, code.times(row, "%target_stride"))
        with code.loop(0, "%columns", lanes) as (column, _):
            at = code.least(column, last)  # the last vector overlaps the one before
            vector = code.load(code.offset(origin, source, at), source)
            code.store(vector, code.offset(place, target, at), target)
    return code.text(["rows", "columns", "source_stride", "target_stride"], ["source", "target"])


def _by_column(code: _Function, dtype: DType, first: str, end: str) -> None:
    """Dot products, with vectors along the depth."""
    last, ragged = code.add(end, -1), code.value(f"urem i64 %depth, {code.lanes}")
    # A tile takes a column from each third of the chunk: three far-apart streams are read from
    # memory 1.5 to 1.9 times as fast as one.
    width = code.value(f"sub i64 {end}, {first}")
    apart = code.value(f"udiv i64 {code.add(width, _TILE_COLUMNS - 1)}, {_TILE_COLUMNS}")
    with code.loop(first, code.add(first, apart), 1) as (column, _):
        indices = [code.add(column, code.times(apart, n)) for n in range(_TILE_COLUMNS)]
        indices = [code.least(each, last) for each in indices]  # past the end, repeat the last
        columns = [code.offset("%matrix", dtype, code.times(n, "%stride")) for n in indices]
        for xs, outs in _row_tiles(code):
            # What is left over from whole vectors comes first, with the other lanes masked.
            mask = code.first_lanes(ragged)
            weights = [code.load(each, dtype) for each in columns]
            heads = [code.masked_product(code.load(x), w, mask) for x in xs for w in weights]
            with code.loop(ragged, "%depth", code.lanes, heads) as (k, sums):
                places = [code.offset(each, dtype, k) for each in columns]
                weights = [code.load(each, dtype) for each in places]
                for each in places:
                    code.prefetch(code.offset(each, dtype, "%stride"))
                pending = iter(sums.copy())
                sums.clear()
                for x in xs:
                    values = code.load(code.offset(x, _FLOAT32, k))
                    sums += [code.multiply_add(values, w, next(pending)) for w in weights]
            for (out, index), total in zip(itertools.product(outs, indices), sums, strict=True):
                place = code.offset(out, _FLOAT32, index)
                code.line(f"store float {code.sum_of_lanes(total)}, ptr {place}")


def _by_row(code: _Function, dtype: DType, first: str, end: str) -> None:
    """Adds multiples of the matrix's rows to `out`, with vectors along the columns.

    A tile of the matrix stays in registers for all rows of `x`. Reading it again would miss the
    cache whenever the stride is a power of two.
    """
    ragged = code.value(f"urem i64 %depth, {_TILE_DEPTH}")
    to_next_tile = code.times("%stride", _TILE_DEPTH)
    for start, stop, height in (0, ragged, 1), (ragged, "%depth", _TILE_DEPTH):
        with (
            code.when(code.value(f"icmp slt i64 {start}, {stop}")),
            code.loop(start, stop, height) as (top, _),
            code.loop(first, end, TILE_VECTORS * code.lanes) as (column, _),
        ):
            indices = [code.add(column, n * code.lanes) for n in range(TILE_VECTORS)]
            tile = []
            for k in range(height):
                row = code.offset("%matrix", dtype, code.times(code.add(top, k), "%stride"))
                tile.append([code.load(code.offset(row, dtype, n), dtype) for n in indices])
                for n in indices[:: max(_CACHE_LINE // (code.lanes * dtype.itemsize), 1)]:
                    code.prefetch(code.offset(row, dtype, code.add(n, to_next_tile)))
            with code.loop(0, "%rows", 1) as (m, _):
                x = code.offset("%x", _FLOAT32, code.add(code.times(m, "%depth"), top))
                out = code.offset("%out", _FLOAT32, code.times(m, "%out_stride"))
                places = [code.offset(out, _FLOAT32, n) for n in indices]
                sums = [code.load(each) for each in places]
                for k, weights in enumerate(tile):
                    factor = code.value(f"load float, ptr {code.offset(x, _FLOAT32, k)}")
                    factors = code.splat("float", factor)
                    pairs = zip(weights, sums, strict=True)
                    sums = [code.multiply_add(factors, w, total) for w, total in pairs]
                for place, total in zip(places, sums, strict=True):
                    code.store(total, place)


def _row_tiles(code: _Function) -> Iterator[tuple[list[str], list[str]]]:
    """A loop over the rows, with a body for each height of tile; gives its rows of x and out."""
    with code.loop(0, "%rows", _TILE_ROWS) as (top, _):
        count = code.least(code.value(f"sub i64 %rows, {top}"), _TILE_ROWS)
        for height in range(1, _TILE_ROWS + 1):
            with code.when(code.value(f"icmp eq i64 {count}, {height}")):
                rows = [code.add(top, n) for n in range(height)]
                yield (
                    [code.offset("%x", _FLOAT32, code.times(n, "%depth")) for n in rows],
                    [code.offset("%out", _FLOAT32, code.times(n, "%out_stride")) for n in rows],
                )


class _Function:
    """Writes one function. Values are their names in the text, and vectors hold float32."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._vector, self._words = f"<{lanes} x float>", f"<{lanes} x i32>"
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self.start("entry")

    def text(self, numbers: Sequence[str], arrays: Sequence[str]) -> str:
        parameters = [f"i64 %{each}" for each in numbers] + [f"ptr %{each}" for each in arrays]
        vector = self._vector
        return "\n".join(
            [
                f"define void @region({', '.join(parameters)}) nounwind {{",
                *self._lines,
                "ret void }",
                "declare i64 @llvm.smin.i64(i64, i64)",
                "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
                f"declare {vector} @llvm.fmuladd.v{self.lanes}f32({vector}, {vector}, {vector})",
            ]
        )

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, instruction: str) -> str:
        name = self.name("%v")
        self.line(f"{name} = {instruction}")
        return name

    def start(self, block: str) -> None:
        self._block = block
        self.line(f"{block}:")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self.name("then"), self.name("after")
        self.line(f"br i1 {condition}, label %{then}, label %{after}")
        self.start(then)
        yield
        self.line(f"br label %{after}")
        self.start(after)

    @contextlib.contextmanager
    def loop(
        self, start: Integer, end: Integer, step: int, initial: Sequence[str] = ()
    ) -> Iterator[tuple[str, list[str]]]:
        """Runs at least once. Gives the index, and a list of the vectors that are carried from one
        pass to the next, in which the body replaces each by its new value."""
        before, body, after = self._block, self.name("loop"), self.name("after")
        self.line(f"br label %{body}")
        self.start(body)
        top, index = len(self._lines), self.name("%i")
        names = [self.name("%sum") for _ in initial]
        carried = names.copy()
        yield index, carried
        following = self.add(index, step)
        phis = [(index, "i64", start, following)]
        phis += zip(names, itertools.repeat(self._vector), initial, carried, strict=False)
        self._lines[top:top] = [
            f"{name} = phi {kind} [{first}, %{before}], [{later}, %{self._block}]"
            for name, kind, first, later in phis
        ]
        more = self.value(f"icmp slt i64 {following}, {end}")
        self.line(f"br i1 {more}, label %{body}, label %{after}")
        self.start(after)

    def add(self, left: Integer, right: Integer) -> str:
        return self.value(f"add nsw i64 {left}, {right}")

    def times(self, left: Integer, right: Integer) -> str:
        return self.value(f"mul nsw i64 {left}, {right}")

    def least(self, left: Integer, right: Integer) -> str:
        return self.value(f"call i64 @llvm.smin.i64(i64 {left}, i64 {right})")

    def offset(self, pointer: str, dtype: DType, elements: Integer) -> str:
        return self.value(f"getelementptr i{8 * dtype.itemsize}, ptr {pointer}, i64 {elements}")

    def prefetch(self, pointer: str) -> None:
        """Any address will do: a prefetch never faults."""
        self.line(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def load(self, pointer: str, dtype: DType = _FLOAT32) -> str:
        if dtype == _FLOAT32:
            return self.value(f"load {self._vector}, ptr {pointer}, align 4")
        stored = f"<{self.lanes} x {'i16' if is_bfloat16(dtype) else 'half'}>"
        halves = self.value(f"load {stored}, ptr {pointer}, align 2")
        if not is_bfloat16(dtype):
            return self.value(f"fpext {stored} {halves} to {self._vector}")
        bits = self._on_words("shl", self.value(f"zext {stored} {halves} to {self._words}"), 16)
        return self.value(f"bitcast {self._words} {bits} to {self._vector}")

    def store(self, vector: str, pointer: str, dtype: DType = _FLOAT32) -> None:
        stored = self._vector
        if is_bfloat16(dtype):
            stored = f"<{self.lanes} x i16>"
            vector = self.value(f"trunc {self._words} {self._bfloat16_bits(vector)} to {stored}")
        elif dtype != _FLOAT32:
            stored = f"<{self.lanes} x half>"
            vector = self.value(f"fptrunc {self._vector} {vector} to {stored}")
        self.line(f"store {stored} {vector}, ptr {pointer}, align {dtype.itemsize}")

    def _bfloat16_bits(self, vector: str) -> str:
        """The upper half of each float, rounded to the nearest, and to even in a tie."""
        words = self._words
        bits = self.value(f"bitcast {self._vector} {vector} to {words}")
        odd = self._on_words("and", self._on_words("lshr", bits, 16), 1)
        rounded = self._on_words("add", self.value(f"add {words} {bits}, {odd}"), 0x7FFF)
        is_nan = self.value(f"fcmp uno {self._vector} {vector}, zeroinitializer")
        nan = self.splat("i32", 0x7FC00000)
        chosen = f"select <{self.lanes} x i1> {is_nan}, {words} {nan}, {words} {rounded}"
        return self._on_words("lshr", self.value(chosen), 16)

    def _on_words(self, instruction: str, words: str, number: int) -> str:
        return self.value(f"{instruction} {self._words} {words}, {self.splat('i32', number)}")

    def splat(self, kind: str, scalar: Integer) -> str:
        vector = f"<{self.lanes} x {kind}>"
        one = self.value(f"insertelement {vector} poison, {kind} {scalar}, i64 0")
        return self.value(
            f"shufflevector {vector} {one}, {vector} poison, {self._words} zeroinitializer"
        )

    def first_lanes(self, count: str) -> str:
        limit = self.splat("i32", self.value(f"trunc i64 {count} to i32"))
        return self.value(f"icmp ult {self._words} {_constants(range(self.lanes))}, {limit}")

    def masked_product(self, left: str, right: str, mask: str) -> str:
        vector = self._vector
        whole = self.value(f"fmul {vector} {left}, {right}")
        return self.value(
            f"select <{self.lanes} x i1> {mask}, {vector} {whole}, {vector} zeroinitializer"
        )

    def multiply_add(self, *operands: str) -> str:
        listed = ", ".join(f"{self._vector} {each}" for each in operands)
        return self.value(f"call {self._vector} @llvm.fmuladd.v{self.lanes}f32({listed})")

    def sum_of_lanes(self, vector: str) -> str:
        width = self.lanes
        while width > 1:
            kind, half = f"<{width} x float>", width // 2
            shuffle = f"shufflevector {kind} {vector}, {kind} poison, <{half} x i32>"
            low = self.value(f"{shuffle} {_constants(range(half))}")
            high = self.value(f"{shuffle} {_constants(range(half, width))}")
            vector, width = self.value(f"fadd <{half} x float> {low}, {high}"), half
        return self.value(f"extractelement <1 x float> {vector}, i64 0")


def _constants(numbers: range) -> str:
    return f"<{', '.join(f'i32 {each}' for each in numbers)}>"
