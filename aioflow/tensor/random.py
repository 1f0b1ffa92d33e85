"""Seeded random tensors that do not depend on how they are scheduled.

Each call takes the next number from its generator at issue. Its values follow from the seed and
that number alone, in blocks with seeds of their own, so any number of threads can fill them.
"""

from __future__ import annotations

import itertools
import operator
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.random  # now: a child forked while a stream imports it could never import it

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import teamwork
from aioflow.runtime.ledger import hooks
from aioflow.tensor import dispatch, dtypes, shapes, table
from aioflow.tensor.creation import DeviceLike
from aioflow.tensor.ops import Op
from aioflow.tensor.shapes import ShapeLike
from aioflow.tensor.spec import spec_of
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import tracer

__all__ = ["Generator", "integers", "normal", "permutation", "seed", "uniform"]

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
        self._state = secrets.randbits(128) if seed is None else int(seed), itertools.count()

    def normal(
        self,
        shape: ShapeLike = (),
        mean: float = 0.0,
        std: float = 1.0,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Normally distributed floats."""
        if not std >= 0:
            raise ValueError(f"normal: std must not be negative, got {std}")
        return self._draw(
            _NORMAL, (float(mean), float(std)), shape, _floating("normal", dtype), device
        )

    def uniform(
        self,
        shape: ShapeLike = (),
        low: float = 0.0,
        high: float = 1.0,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Floats spread evenly from `low` up to but not including `high`."""
        if not low <= high:
            raise ValueError(f"uniform: low ({low}) must not exceed high ({high})")
        bounds = float(low), float(high)
        return self._draw(_UNIFORM, bounds, shape, _floating("uniform", dtype), device)

    def integers(
        self,
        low: int,
        high: int,
        shape: ShapeLike = (),
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Whole numbers from `low` up to but not including `high`."""
        kind = dtypes.supported("integers", dtypes.int64 if dtype is None else dtype)
        if kind.kind not in "iu":
            raise TypeError(f"integers: dtype must be an integer type, not {kind}")
        bounds = operator.index(low), operator.index(high)
        if not np.iinfo(kind).min <= low < high <= np.iinfo(kind).max + 1:
            raise ValueError(f"integers: {low} to {high} is not a range of {kind} values")
        return self._draw(_INTEGERS, bounds, shape, kind, device)

    def permutation(self, n: int, *, device: DeviceLike = None) -> Tensor:
        """The numbers below `n` in random order."""
        return self._draw(_PERMUTATION, (), operator.index(n), dtypes.int64, device)

    def _draw(
        self, op: Op, args: tuple[Any, ...], shape: ShapeLike, dtype: DType, device: DeviceLike
    ) -> Tensor:
        params: dict[str, Any] = {"shape": shapes.checked(op.name, shape), "dtype": dtype}
        place = devices.find(device)
        if (trace := tracer.get()) is None:
            return dispatch.apply(op, (*self._next_key(), *args), params, CPU).to_device(place)

        def fill(out: Array, key: tuple[int, int]) -> None:
            op.compute(CPU, out, *key, *args, **params)

        spec = spec_of(params["shape"], dtype, CPU)
        return trace.draw(op.name, fill, self._next_key, spec).to_device(place)

    def _next_key(self) -> tuple[int, int]:
        entropy, calls = self._state
        return entropy, next(calls)


def _floating(caller: str, dtype: Any) -> DType:
    kind = dtypes.supported(caller, dtypes.float64 if dtype is None else dtype)
    if kind.kind != "f":
        raise TypeError(f"{caller}: dtype must be a real floating type, not {kind}")
    return kind


def _blockwise(name: str, fill: Callable[..., None], block: int | None = _BLOCK) -> Op:
    def compute(
        device: Device, out: Array, entropy: int, call: int, *args: Any, shape: Shape, dtype: DType
    ) -> None:
        flat, length = out.reshape(-1), block or out.size

        def piece(index: int) -> None:
            bits = np.random.PCG64(np.random.SeedSequence(entropy, spawn_key=(call, index)))
            fill(np.random.Generator(bits), flat[index * length : (index + 1) * length], *args)

        if out.size <= length:
            piece(0)
        else:
            teamwork.run_pieces(piece, -(-out.size // length))

    return table.generated(name, compute)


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

_default = Generator()
seed = _default.seed
normal = _default.normal
uniform = _default.uniform
integers = _default.integers
permutation = _default.permutation


def _diverge_in_child() -> None:
    if not _default._seeded:
        _default.seed()


hooks.forked.append(_diverge_in_child)
