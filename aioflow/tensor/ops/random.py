"""Seeded random tensors that do not depend on how they are scheduled.

Each call takes the next number from its generator at issue. Its values follow from the seed and
that number alone, in blocks with seeds of their own, so any number of threads can fill them.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from aioflow import devices
from aioflow._platform import uninterrupted
from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import hooks, parallel_for, type_name
from aioflow.tensor.core import checks, dtypes, shapes, table
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.shapes import ShapeLike
from aioflow.tensor.core.spec import spec_of
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.core.tracing import tracer
from aioflow.tensor.interop.from_host import as_tensors, call
from aioflow.tensor.ops import creation, elementwise, searching, sorting, views
from aioflow.tensor.ops.creation import DeviceLike

__all__ = [
    "Generator",
    "choice",
    "default_rng",
    "integers",
    "normal",
    "permutation",
    "rand",
    "randint",
    "randn",
    "random",
    "seed",
    "shuffle",
    "standard_normal",
    "uniform",
]

Size = ShapeLike | None
Names = tuple[str, str]

_BLOCK = 1 << 17  # changing it changes every seeded result above this size


class Generator:
    """A source of random tensors. The same seed and calls give the same numbers on any device."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`, or from the system's entropy."""
        if seed is not None and operator.index(seed) < 0:
            raise ValueError(f"seed: must not be negative, got {seed}")
        if (trace := tracer.get()) is not None:
            trace.each_call(lambda: self.seed(seed))
            if hasattr(self, "_state"):
                return
        self._seeded = seed is not None
        entropy = int.from_bytes(os.urandom(16)) if seed is None else int(seed)
        self._state = entropy, itertools.count()

    def __getstate__(self) -> dict[str, Any]:
        """From Python 3.14 a counter cannot be pickled, and only its text says where it stands."""
        entropy, counter = self._state
        return vars(self) | {"_state": (entropy, int(repr(counter)[len("count(") : -1]))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        entropy, counter = state["_state"]
        counter = itertools.count(counter) if isinstance(counter, int) else counter
        vars(self).update(state, _state=(entropy, counter))

    def normal(
        self, *args: Any, dtype: Any = None, device: DeviceLike = None, **named: Any
    ) -> Tensor:
        """Normally distributed floats: `normal(shape, mean, std)` or `normal(loc, scale, size)`."""
        shape, mean, std = _arguments("normal", args, named, ("mean", "std"), ("loc", "scale"))
        if not _are_numbers(mean, std):
            return self._scaled(_NORMAL, shape, mean, std, dtype, device)
        if not std >= 0:
            raise ValueError(f"normal: std must not be negative, got {std}")
        return self._draw(
            _NORMAL, (float(mean), float(std)), shape, _floating("normal", dtype), device
        )

    def uniform(
        self, *args: Any, dtype: Any = None, device: DeviceLike = None, **named: Any
    ) -> Tensor:
        """Floats from `low` up to `high`: `uniform(shape, low, high)` or `(low, high, size)`."""
        shape, low, high = _arguments("uniform", args, named, ("low", "high"), ("low", "high"))
        if not _are_numbers(low, high):
            width = elementwise.subtract(high, low)
            return self._scaled(_UNIFORM, shape, low, width, dtype, device)
        if not low <= high:
            raise ValueError(f"uniform: low ({low}) must not exceed high ({high})")
        bounds = float(low), float(high)
        return self._draw(_UNIFORM, bounds, shape, _floating("uniform", dtype), device)

    def random(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        """`uniform` from 0 up to 1."""
        return self.uniform(size=size, dtype=dtype, device=device)

    def standard_normal(
        self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None
    ) -> Tensor:
        """`normal` with mean 0 and deviation 1."""
        return self.normal(size=size, dtype=dtype, device=device)

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Size = None,
        dtype: Any = None,
        *,
        shape: Size = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Whole numbers from `low` up to but not including `high`; with one bound, from 0."""
        kind = dtypes.supported("integers", dtypes.int64 if dtype is None else dtype)
        if kind.kind not in "iu":
            raise TypeError(f"integers: dtype must be an integer type, not {kind}")
        bounds = (0, low) if high is None else (low, high)
        low, high = checks.whole_numbers("integers", "low and high", bounds)
        if not np.iinfo(kind).min <= low < high <= np.iinfo(kind).max + 1:
            raise ValueError(f"integers: {low} to {high} is not a range of {kind} values")
        return self._draw(_INTEGERS, (low, high), shape if size is None else size, kind, device)

    def permutation(self, x: int | Tensor, /, *, device: DeviceLike = None) -> Tensor:
        """The numbers below `x`, or a copy of the rows of a tensor, in random order."""
        count, rows = _population(x, device)
        if rows is None:
            return self._draw(_PERMUTATION, (), count, dtypes.int64, device)
        return rows[self.permutation(count, device=rows.device)]

    def shuffle(self, x: Tensor, /) -> None:
        """Put the rows of `x` in random order, in place."""
        if not isinstance(x, Tensor):
            raise TypeError(f"shuffle: expected a tensor, not {type_name(x)}")
        x[...] = x[self.permutation(len(x), device=x.device)]

    def choice(
        self,
        x: int | Tensor,
        /,
        size: Size = None,
        replace: bool = True,
        p: Tensor | None = None,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """A sample of the numbers below `x`, or of its rows, with chances in proportion to `p`."""
        count, rows = _population(x, device)
        shape = checks.checked("choice", () if size is None else size)
        wanted = math.prod(shape)
        if wanted > count and not (replace and count > 0):
            raise ValueError(f"choice: cannot take {wanted} from {count}")
        device = device if rows is None else rows.device
        if p is not None:
            picks = self._weighted(
                creation.asarray(p, float, device=device), count, wanted, replace
            )
        elif replace and wanted:
            picks = self.integers(0, count, wanted, device=device)
        else:
            picks = self.permutation(count, device=device)[:wanted]
        return picks.reshape(shape) if rows is None else rows[picks.reshape(shape)]

    def _weighted(self, chances: Tensor, count: int, wanted: int, replace: bool) -> Tensor:
        if chances.shape != (count,):
            raise ValueError(f"choice: p has shape {chances.shape}, not {(count,)}")
        chances = call(_CHANCES, chances, needed=min(wanted, 1) if replace else wanted)
        if replace:
            ends = chances.cumsum()
            drawn = self.random(wanted, device=chances.device)
            return searching.searchsorted(ends / ends[-1:], drawn, "right")
        # Each waits an exponential time at its own rate, and the first to arrive are taken.
        waits = -elementwise.log(self.uniform((count,), math.ulp(0), 1, device=chances.device))
        return sorting.topk(chances / waits, wanted).indices

    def _scaled(
        self, op: Op, shape: Size, offset: Any, scale: Any, dtype: Any, device: DeviceLike
    ) -> Tensor:
        """For parameters that are arrays."""
        kind, given = _floating(op.name, dtype), as_tensors(op.name, (offset, scale))
        offset, scale = (creation.asarray(x, kind, device=device) for x in given)
        if shape is None:
            shape = views.broadcast_shapes(offset.shape, scale.shape)
        drawn = self._draw(op, (0.0, 1.0), shape, kind, offset.device)
        drawn *= scale
        drawn += offset
        return drawn

    def _draw(
        self, op: Op, args: tuple[Any, ...], shape: Size, dtype: DType, device: DeviceLike
    ) -> Tensor:
        _import_generators()
        shape = () if shape is None else shape
        params: dict[str, Any] = {"shape": checks.checked(op.name, shape), "dtype": dtype}
        place = devices.find(device)
        if (trace := tracer.get()) is None:
            return apply(op, (*self._next_key(), *args), params, CPU).to_device(place)

        def fill(out: Array, key: tuple[int, int]) -> None:
            op.compute(CPU, out, *key, *args, **params)

        spec = spec_of(params["shape"], dtype, CPU)
        return trace.draw(op.name, fill, self._next_key, spec).to_device(place)

    def _next_key(self) -> tuple[int, int]:
        entropy, calls = self._state
        return entropy, next(calls)


def default_rng(seed: int | Generator | None = None) -> Generator:
    """NumPy's way to make a generator. The numbers are not NumPy's for that seed."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def rand(*shape: int) -> Tensor:
    """`uniform`, with the lengths one by one."""
    return uniform(shape)


def randn(*shape: int) -> Tensor:
    """`normal`, with the lengths one by one."""
    return normal(shape)


def _arguments(
    caller: str, args: tuple[Any, ...], named: dict[str, Any], ours: Names, numpys: Names
) -> tuple[Size, Any, Any]:
    """The shape and two parameters. The shape is first if it is a tuple or the only argument."""
    alone = len(args) == 1 and isinstance(args[0], (int, np.integer, list))
    sized = "size" in named or "shape" in named
    shape_first = bool(args) and not sized and (alone or isinstance(args[0], tuple))
    order = ("shape", *ours) if shape_first else (*ours, "shape")
    renamed = dict(zip(("size", *numpys), ("shape", *ours), strict=True))
    if len(args) > len(order):
        raise TypeError(f"{caller}: takes at most 3 positional arguments, not {len(args)}")
    given = dict(zip(order, args, strict=False))
    for name, value in named.items():
        if (own := renamed.get(name, name)) not in order or own in given:
            raise TypeError(f"{caller}: the argument {name!r} is unknown or given twice")
        given[own] = value
    return given.get("shape"), given.get(ours[0], 0.0), given.get(ours[1], 1.0)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(each, numbers.Real) for each in values)


def _population(x: Any, device: DeviceLike) -> tuple[int, Tensor | None]:
    """How many there are to draw from, and the tensor of them unless they are just numbered."""
    if isinstance(x, (int, np.integer)) or getattr(x, "ndim", None) == 0:
        return operator.index(x), None
    rows = creation.asarray(x, device=device)
    return len(rows), rows


def _checked_chances(xp: Any, chances: Array, *, needed: int) -> Array:
    if not (xp.isfinite(chances) & (chances >= 0)).all() or int((chances > 0).sum()) < needed:
        raise ValueError(f"choice: p must be finite and not negative, with {needed} above zero")
    return chances.copy()


def _floating(caller: str, dtype: Any) -> DType:
    kind = dtypes.supported(caller, dtypes.float64 if dtype is None else dtype)
    if kind_of(kind) != "f":
        raise TypeError(f"{caller}: dtype must be a real floating type, not {kind}")
    return kind


def _blockwise(name: str, fill: Callable[..., None], block: int | None = _BLOCK) -> Op:
    def compute(
        device: Device,
        out: Array,
        entropy: int,
        number: int,
        *args: Any,
        shape: Shape,
        dtype: DType,
    ) -> None:
        flat, length = out.reshape(-1), block or out.size

        def piece(index: int) -> None:
            bits = np.random.PCG64(np.random.SeedSequence(entropy, spawn_key=(number, index)))
            fill(np.random.Generator(bits), flat[index * length : (index + 1) * length], *args)

        if out.size <= length:
            piece(0)
        else:
            parallel_for(piece, -(-out.size // length))

    return table.generated(name, compute, takes_bfloat16=True)


def _drawn_as(out: Array) -> Any:
    return np.float64 if out.dtype == np.float64 else np.float32


def _normal(rng: Any, out: Array, mean: float, std: float) -> None:
    out[...] = rng.standard_normal(out.size, _drawn_as(out)) * std + mean


def _uniform(rng: Any, out: Array, low: float, high: float) -> None:
    out[...] = rng.random(out.size, _drawn_as(out)) * (high - low) + low
    ends = np.array([high, low], out.dtype)
    np.minimum(out, np.nextafter(*ends), out=out)  # rounding may have reached `high`


def _integers(rng: Any, out: Array, low: int, high: int) -> None:
    out[...] = rng.integers(low, high, out.size, out.dtype)


def _permutation(rng: Any, out: Array) -> None:
    out[...] = rng.permutation(out.size)


_NORMAL = _blockwise("normal", _normal)
_UNIFORM = _blockwise("uniform", _uniform)
_INTEGERS = _blockwise("integers", _integers)
_PERMUTATION = _blockwise("permutation", _permutation, block=None)
_CHANCES = table.routine("choice", shapes.unchanged, table.same_dtype, _checked_chances)

_default = Generator()
seed = _default.seed
normal = _default.normal
uniform = _default.uniform
integers = randint = _default.integers
random = _default.random
standard_normal = _default.standard_normal
choice = _default.choice
shuffle = _default.shuffle
permutation = _default.permutation
next_key = _default._next_key  # noqa: SLF001  (not public; it draws without an op)


def _diverge_in_child() -> None:
    if not _default._seeded:
        _default.seed()


hooks.forked.append(_diverge_in_child)


@functools.cache
def _import_generators() -> None:
    """Not left to the stream, since a child forked in the middle of an import has to repeat it.

    Signals wait for it: Cython's start-up code has a bare `except`, which would swallow Ctrl-C.
    """
    uninterrupted(importlib.import_module, "numpy.random")
