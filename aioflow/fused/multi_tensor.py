"""Applies an optimizer's elementwise rule in place to many tensors at once.

A group is one parameter with its gradient and its state. A tensor with gaps, or laid out unlike its
parameter, is copied for the step.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.fused import common, multi_tensor_cuda
from aioflow.runtime import type_name
from aioflow.tensor import Tensor, issue_step, spec_of, tracer

_BLOCK_ELEMENTS = 1 << 17
_MOST_TRACED_AS_OPS = 96
_MINIMUMS = {"lr": 0, "step": 1}  # these settings may also be tensors
_GRADS = 1  # the position of the one list that is only read


class Rule(NamedTuple):
    """An optimizer's arithmetic, written for each place where it can run."""

    name: str
    roles: tuple[str, ...]
    """What the CUDA C calls an element of each list."""
    on_cpu: Callable[..., None]
    """Gets a block from each list, and the settings as keywords."""
    cuda_setup: str
    """CUDA C that each thread runs once."""
    cuda_element: str
    """CUDA C that updates one element."""
    factors: Callable[..., dict[str, float]]
    """From the settings, all the numbers that depend on `lr` or `step`."""
    in_ops: Callable[..., None]
    """For a graph. Gets a tensor from each list, and the settings and the factors as keywords."""


class Update:
    """One optimizer step, on our tensors or torch's. It uses only attributes that both have."""

    def __init__(self, rule: Rule, lists: dict[str, Any], settings: dict[str, Any]) -> None:
        self.rule = rule
        self._lists = {label: self._listed(label, each) for label, each in lists.items()}
        self._settings = dict(settings)
        self._tensor_settings: dict[str, Any] = {}
        for label in _MINIMUMS:
            if isinstance(settings.get(label), numbers.Real):
                self._settings[label] = self._number(label, settings[label])
            elif label in settings:
                self._tensor_settings[label] = settings[label]

    def issue(self) -> None:
        updates, reads = self.take_tensors(Tensor, _start_of)
        for each in updates:
            if each.dtype not in common.COMPUTE_DTYPES:
                raise TypeError(f"{self.rule.name}: not defined for {each.dtype}")
        for label, each in zip(self._tensor_settings, reads, strict=False):
            if each.dtype.kind not in "iuf":
                raise TypeError(f"{self.rule.name}: {label} must be real, not {each.dtype}")
        if tracer.get() is not None and _is_better_traced_as_ops(updates):
            with np.errstate(all="ignore"):  # as a decorator, it would be taken for the user's line
                self._trace_as_ops(updates, reads)
        elif updates:  # never in the caller, where Ctrl-C could leave half a step
            issue_step(self.rule.name, self.compute, updates=updates, reads=reads)

    def take_tensors(
        self, kind: type, start_of: Callable[[Any], Hashable]
    ) -> tuple[list[Any], list[Any]]:
        """Check the tensors, and return those to update and those to read.

        This object then drops them, so that a queued step does not keep them alive.
        """
        lists, tensor_settings = self._lists, self._tensor_settings
        self._lists, self._tensor_settings = {}, dict.fromkeys(tensor_settings)
        for label, each in tensor_settings.items():
            if not isinstance(each, kind) or each.shape != ():  # type: ignore[attr-defined]
                raise TypeError(f"{self.rule.name}: {label} must be a number or a 0-d tensor")
        for label, tensors in lists.items():
            self._check_like_params(label, tensors, lists["params"], kind)
        grads = lists.pop("grads")
        updates = [each for tensors in lists.values() for each in tensors]
        starts = [start_of(each) for each in updates if 0 not in each.shape]
        if len(set(starts)) < len(starts):
            raise ValueError(f"{self.rule.name}: a tensor is twice among {' and '.join(lists)}")
        return updates, [*tensor_settings.values(), *grads]

    @common.ignore_float_errors
    def compute(
        self, device: Device, _: list[Array], updates: list[Array], reads: list[Array]
    ) -> None:
        lists = self._by_role(updates, reads)
        on_cpu = device is CPU
        tensor_settings = (
            self._read_settings(reads)
            if on_cpu
            else dict(zip(self._tensor_settings, reads, strict=False))
        )
        run = _run_on_cpu if on_cpu else multi_tensor_cuda.run

        given = [_in_memory_order(arrays) for arrays in zip(*lists, strict=True) if arrays[0].size]
        dense = [[x if x.flags.c_contiguous else x.copy("C") for x in arrays] for arrays in given]
        run(self.rule, dense, self._settings | tensor_settings)
        for originals, arrays in zip(given, dense, strict=True):
            for role, original in enumerate(originals):
                if role != _GRADS and arrays[role] is not original:
                    original[...] = arrays[role]

    def _trace_as_ops(self, updates: list[Tensor], reads: list[Tensor]) -> None:
        rule, settings = self.rule, self._settings
        factors: dict[str, Any] = rule.factors(
            **settings | dict.fromkeys(self._tensor_settings, 1.0)
        )

        def compute_factors(
            _: Device, results: list[Array], __: list[Array], given: list[Array]
        ) -> None:
            for at, value in enumerate(
                rule.factors(**settings | self._read_settings(given)).values()
            ):
                results[at][()] = value

        if tensor_settings := reads[: len(self._tensor_settings)]:
            specs = [spec_of((), updates[0].dtype, CPU)] * len(factors)
            made = issue_step(rule.name, compute_factors, reads=tensor_settings, results=specs)
            factors = dict(zip(factors, made, strict=True))
        for tensors in zip(*self._by_role(updates, reads), strict=True):
            rule.in_ops(*tensors, **settings | factors)

    def _by_role(self, updates: list[Any], reads: list[Any]) -> list[list[Any]]:
        count = len(reads) - len(self._tensor_settings)
        lists = [updates[start : start + count] for start in range(0, len(updates), count)]
        lists.insert(_GRADS, reads[-count:])
        return lists

    def _read_settings(self, reads: list[Array]) -> dict[str, float]:
        given = zip(self._tensor_settings, reads, strict=False)
        return {label: self._number(label, each.item()) for label, each in given}

    def _number(self, label: str, value: Any) -> float:
        return common.number(self.rule.name, label, value, _MINIMUMS[label])

    def _listed(self, label: str, tensors: Any) -> list[Any]:
        if not isinstance(tensors, Iterable) or hasattr(tensors, "shape") or type(tensors) is dict:
            given = type_name(tensors)
            raise TypeError(f"{self.rule.name}: {label} must be a list of tensors, not {given}")
        return list(tensors)

    def _check_like_params(self, label: str, tensors: Any, params: Any, kind: type) -> None:
        name = self.rule.name
        if len(tensors) != len(params):
            raise ValueError(f"{name}: {len(params)} params, but {len(tensors)} {label}")
        for index, (each, param) in enumerate(zip(tensors, params, strict=True)):
            if not isinstance(each, kind):
                given = type_name(each, qualify_ours=True)
                raise TypeError(f"{name}: {label}[{index}] must be a tensor, not {given}")
            for fact, error in (("shape", ValueError), ("dtype", TypeError)):
                if getattr(each, fact) != getattr(param, fact):
                    raise error(
                        f"{name}: {label}[{index}] has {fact} {getattr(each, fact)}, "
                        f"but params[{index}] has {getattr(param, fact)}"
                    )


def _is_better_traced_as_ops(updates: list[Tensor]) -> bool:
    """On the CPU a graph can fuse and compile plain ops, which beats this module's loop."""
    if not 0 < len(updates) <= _MOST_TRACED_AS_OPS or updates[0].device is not CPU:
        return False
    dtype = updates[0].dtype
    return dtype != np.float16 and all(x.dtype == dtype and x._view is None for x in updates)


def _start_of(tensor: Tensor) -> Hashable:
    layout = getattr(tensor._view, "layout", None)
    return tensor._buffer, 0 if layout is None else layout.offset


def _in_memory_order(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """A transposed or channels-last parameter needs no copy if the others are laid out alike."""
    param = arrays[0]
    if param.flags.c_contiguous:
        return arrays
    axes = sorted(range(param.ndim), key=lambda axis: -param.strides[axis])
    return tuple(each.transpose(axes) for each in arrays)


def _run_on_cpu(rule: Rule, groups: list[list[Array]], settings: dict[str, float]) -> None:
    batches = list(_cache_sized_batches(groups))

    def run(index: int) -> None:
        for blocks in batches[index]:
            if blocks[0].dtype != np.float16:
                rule.on_cpu(*blocks, **settings)
                continue
            wide = [each.astype(np.float32) for each in blocks]
            rule.on_cpu(*wide, **settings)
            for role, block in enumerate(blocks):
                if role != _GRADS:
                    block[...] = wide[role]

    common.run_pieces(run, len(batches))


def _cache_sized_batches(groups: list[list[Array]]) -> Iterator[list[list[Array]]]:
    """Large tensors in cache-sized blocks, and small ones together."""
    batch: list[list[Array]] = []
    elements = 0
    for arrays in groups:
        flat = [each.reshape(-1) for each in arrays]
        for start in range(0, flat[0].size, _BLOCK_ELEMENTS):
            if elements >= _BLOCK_ELEMENTS:
                yield batch
                batch, elements = [], 0
            batch.append([each[start : start + _BLOCK_ELEMENTS] for each in flat])
            elements += batch[-1][0].size
    yield batch
