"""From samples to the arrays of a batch.

Each worker writes its sample straight into its row, in arrays laid out after whichever sample came
first. If one does not fit, the batch is stacked anew in order, so that neither the result nor the
error depends on which that was.
"""

from __future__ import annotations

import importlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

from aioflow import devices
from aioflow.data import samples
from aioflow.data.samples import ARRAY, NUMBER, OBJECT, Flat, Structure
from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import Callsite, issue_unthrottled, prepare_background, result_of, type_name
from aioflow.tensor import adopt, dtypes

Path = tuple[str, ...]


class Collated(NamedTuple):
    arrays: list[Array]
    build: Callable[[list[Any]], Any]  # the batch, given a tensor for each array


class Output(NamedTuple):
    """What the arrays of a batch become."""

    device: Device
    to_torch: bool
    callsite: Callsite

    @classmethod
    def checked(cls, what: str, output: Any, device: Any, callsite: Callsite) -> Output:
        if output not in ("aioflow", "torch"):
            raise ValueError(f"{what}: output is 'aioflow' or 'torch', not {output!r}")
        if output == "torch":
            importlib.import_module("torch")  # here, so that a worker never has to
        return cls(devices.find(device), output == "torch", callsite)

    def build(self, collated: Collated) -> Any:
        """With finished tensors, so that nothing which is cancelled later can spoil a batch."""
        arrays, build = collated
        if self.device is not CPU and arrays:
            arrays = self._upload(arrays)
        return build([self._tensor(each) for each in arrays])

    def _upload(self, hosts: list[Array]) -> Any:
        gpu: Any = self.device
        upload = prepare_background(
            "upload",
            lambda: [*map(gpu._upload, hosts)],
            gpu._upload_queue,
            self.callsite,
            Context(),
        )
        issue_unthrottled(upload)
        return result_of(upload)

    def _tensor(self, array: Array) -> Any:
        if not self.to_torch:
            return adopt(array, self.device)
        torch = importlib.import_module("torch")
        if self.device is not CPU:
            return torch.from_dlpack(adopt(array, self.device))
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class Rows:
    """The default collation. Any thread may `put` a row that is its own."""

    def __init__(self, count: int, device: Device) -> None:
        self._count = count
        self._device = device
        self._allocating = threading.Lock()
        self._structure: Structure | None = None
        self._columns: list[Any] = []
        self._misfits: dict[int, Flat] = {}

    def put(self, row: int, sample: Flat) -> None:
        if self._structure is None:
            self._lay_out(sample.structure)
        if sample.structure == self._structure:
            for column, leaf in zip(self._columns, sample.leaves, strict=True):
                column[row] = leaf
        else:
            self._misfits[row] = sample.detached()

    def misfits(self, indices: dict[int, int]) -> dict[int, BaseException]:
        """An error for each of these rows that `collate` could not stack with most of them."""
        if not (self._misfits and indices):
            return {}
        rows, outlines = list(indices), [*map(_Outline, indices.values(), self._flats(indices))]
        return {rows[place]: error for place, error in _misfits(outlines)}

    def collate(self, indices: dict[int, int]) -> Collated:
        """`indices` has the index of the sample in each row that was put, in order."""
        assert self._structure is not None
        if self._misfits or len(indices) < self._count:
            structure, columns = self._restack(indices)
        else:
            structure = self._structure
            kinds = samples.leaf_structures(structure)
            columns = [
                _numbers(column, list(indices.values())) if kind == NUMBER else column
                for kind, column in zip(kinds, self._columns, strict=True)
            ]

        def build(tensors: list[Any]) -> Any:
            rest = iter(tensors)
            leaves = (column if type(column) is list else next(rest) for column in columns)
            return samples.rebuild(structure, leaves)

        return Collated([column for column in columns if type(column) is not list], build)

    def _lay_out(self, structure: Structure) -> None:
        with self._allocating:
            if self._structure is None:
                self._columns = [
                    _allocate((self._count, *leaf[1]), leaf[2], self._device)
                    if leaf[0] == ARRAY
                    else [None] * self._count
                    for leaf in samples.leaf_structures(structure)
                ]
                self._structure = structure

    def _flats(self, rows: Iterable[int]) -> list[Flat]:
        assert self._structure is not None
        return [
            self._misfits.get(row) or Flat(self._structure, [each[row] for each in self._columns])
            for row in rows
        ]

    def _restack(self, indices: dict[int, int]) -> tuple[Structure, list[Any]]:
        flats = self._flats(indices)
        outlines = [*map(_Outline, indices.values(), flats)]
        for _, error in _misfits(outlines):
            raise error
        columns: list[Any] = []
        for path in outlines[0].leaves:
            values = [outline.leaves[path] for outline in outlines]
            if outlines[0].forms[path] == OBJECT:
                columns.append(values)
            elif not any(isinstance(value, (np.ndarray, np.generic)) for value in values):
                columns.append(_numbers(values, list(indices.values())))
            else:
                dtype = np.result_type(*{np.asarray(value).dtype for value in values})
                stacked = _allocate((len(values), *np.shape(values[0])), dtype, self._device)
                columns.append(np.stack(values, out=stacked))
        return flats[0].structure, columns


class Listed:
    """Collation by the user's function, which gets the samples as they are."""

    def __init__(self, function: Callable[[list[Any]], Any], device: Device) -> None:
        self._function = function
        self._device = device
        self._samples: dict[int, Any] = {}

    def put(self, row: int, sample: Any) -> None:
        self._samples[row] = sample

    def collate(self, indices: dict[int, int]) -> Collated:
        arrays: list[Array] = []

        def snapshot(array: Array) -> Array:  # it may be a view of the dataset
            arrays.append(_allocate(array.shape, array.dtype, self._device))
            arrays[-1][...] = array
            return arrays[-1]

        batch = samples.map_arrays(
            self._function([self._samples[row] for row in indices]), snapshot
        )

        def build(tensors: list[Any]) -> Any:
            rest = iter(tensors)
            return samples.map_arrays(batch, lambda _: next(rest))

        return Collated(arrays, build)


def _allocate(shape: Shape, dtype: DType, device: Device) -> Array:
    """For a GPU it is pinned, once earlier uploads have left such memory in the cache."""
    dtype = dtypes.supported("collate", dtype)
    pinned = device._staging(shape, dtype)
    return CPU._empty(shape, dtype) if pinned is None else pinned


def _numbers(values: list[Any], indices: Sequence[int]) -> Array:
    array = np.array(values)
    if array.dtype.kind in "biu" or (array.dtype.kind != "O" and set(map(type, values)) != {int}):
        return array
    # NumPy rounds integers that fit no one type, or keeps them as objects.
    if all(type(value) is int and 0 <= value < 1 << 64 for value in values):
        return np.array(values, np.uint64)
    index, _ = max(zip(indices, values, strict=True), key=lambda pair: abs(pair[1]))
    raise OverflowError(f"sample {index} has an integer that does not fit in 64 bits")


class _Outline:
    """What must agree between samples, by path; the order of keys and the dtypes need not."""

    def __init__(self, index: int, sample: Flat) -> None:
        self.index = index
        self.forms: dict[Path, Any] = {}
        self.leaves: dict[Path, Any] = {}
        self._walk(sample.structure, (), sample.leaves[::-1])

    def describe(self, path: Path) -> str:
        form = self.forms[path]
        if form == OBJECT:
            leaf = self.leaves[path]
            return "None" if leaf is None else f"a {type_name(leaf)}"
        if form[0] == ARRAY:
            return f"shape {form[1]}"
        kind, steps = form
        if kind is dict:
            return f"the keys [{', '.join(sorted(step[1:-1] for step in steps))}]"
        return f"a {kind.__name__} of {len(steps)}"

    def _walk(self, structure: Structure, path: Path, leaves: list[Any]) -> None:
        if samples.is_leaf(structure):
            self.forms[path] = (ARRAY, ()) if structure == NUMBER else structure[:2]
            self.leaves[path] = leaves.pop()
            return
        kind, keys, children = structure
        kind = dict if issubclass(kind, Mapping) else kind
        if keys is None or kind is dict:
            steps = [f"[{key!r}]" for key in keys or range(len(children))]
        else:
            steps = [f".{key}" for key in keys]
        self.forms[path] = kind, frozenset(steps)
        for step, child in zip(steps, children, strict=True):
            self._walk(child, (*path, step), leaves)


def _misfits(outlines: list[_Outline]) -> Iterator[tuple[int, ValueError]]:
    """The place of each sample that differs from most, and an error that says how."""
    forms = [frozenset(outline.forms.items()) for outline in outlines]
    usual = outlines[forms.index(Counter(forms).most_common(1)[0][0])]
    for place, outline in enumerate(outlines):
        for path, form in usual.forms.items():  # a container comes before what is in it
            if outline.forms[path] != form:
                where = f" at {''.join(path)}" if path else ""
                error = ValueError(
                    f"sample {outline.index} has {outline.describe(path)}{where}, but "
                    f"sample {usual.index} has {usual.describe(path)}; make them alike, or pass "
                    "a `collate` function"
                )
                vars(error)["sample_index"] = outline.index
                yield place, error
                break
