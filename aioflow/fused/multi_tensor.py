"""One elementwise rule applied in place to lists of tensors: the checks, and the run on the CPU."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.fused import common, updates_cuda
from aioflow.runtime import type_name
from aioflow.tensor import Tensor, issue_step, spec_of, tracer

_BLOCK_ELEMENTS = 1 << 17
_MOST_TRACED_AS_OPS = 96
_LOWEST = {"lr": 0, "step": 1}  # these settings may also be tensors
_GRADS = 1  # the position of the one list that is only read


class Rule(NamedTuple):
    name: str
    roles: tuple[str, ...]
    """What the CUDA C calls an element of each list."""
    on_cpu: Callable[..., None]
    """Gets a block from each list, and the settings as keywords."""
    cuda_setup: str
    cuda_element: str
    factors: Callable[..., dict[str, float]]
    """From the settings, all the numbers that depend on `lr` or `step`."""
    in_ops: Callable[..., None]
    """Gets a tensor from each list, and the settings and the factors as keywords."""


class Update:
    """A checked call. It serves our tensors and torch's, by their `shape`, `dtype` and `device`."""

    def __init__(self, rule: Rule, lists: dict[str, Any], settings: dict[str, Any]) -> None:
        self.rule = rule
        self._lists = {label: self._listed(label, each) for label, each in lists.items()}
        self._settings = dict(settings)
        self._varying: dict[str, Any] = {}
        for label in _LOWEST:
            if isinstance(settings.get(label), numbers.Real):
                self._settings[label] = self._number(label, settings[label])
            elif label in settings:
                self._varying[label] = settings[label]

    def issue(self) -> None:
        updates, reads = self.take_tensors(Tensor, _place)
        for each in updates:
            if each.dtype not in common.WORKING:
                raise TypeError(f"{self.rule.name}: not defined for {each.dtype}")
        for label, each in zip(self._varying, reads, strict=False):
            if each.dtype.kind not in "iuf":
                raise TypeError(f"{self.rule.name}: {label} must be real, not {each.dtype}")
        if tracer.get() is not None and _suit_a_graphs_own_fusion(updates):
            with np.errstate(all="ignore"):  # a decorator's frame would pass for the user's line
                self._trace_as_ops(updates, reads)
        elif updates:  # never in the caller, where Ctrl-C could leave half a step
            issue_step(self.rule.name, self.compute, updates=updates, reads=reads)

    def take_tensors(
        self, kind: type, place: Callable[[Any], Hashable]
    ) -> tuple[list[Any], list[Any]]:
        """Those to update and those to read. It keeps none, so that they can be freed."""
        lists, varying = self._lists, self._varying
        self._lists, self._varying = {}, dict.fromkeys(varying)
        for label, each in varying.items():
            if not isinstance(each, kind) or each.shape != ():  # type: ignore[attr-defined]
                raise TypeError(f"{self.rule.name}: {label} must be a number or a 0-d tensor")
        for label, tensors in lists.items():
            self._check_like_params(label, tensors, lists["params"], kind)
        grads = lists.pop("grads")
        updates = [each for tensors in lists.values() for each in tensors]
        places = [place(each) for each in updates if 0 not in each.shape]
        if len(set(places)) < len(places):
            raise ValueError(f"{self.rule.name}: a tensor is twice among {' and '.join(lists)}")
        return updates, [*varying.values(), *grads]

    @common.quietly
    def compute(
        self, device: Device, _: list[Array], updates: list[Array], reads: list[Array]
    ) -> None:
        lists = self._by_role(updates, reads)
        on_cpu = device is CPU
        varying = self._numbers(reads) if on_cpu else dict(zip(self._varying, reads, strict=False))
        run = _run_on_cpu if on_cpu else updates_cuda.run

        given = [_in_memory_order(arrays) for arrays in zip(*lists, strict=True) if arrays[0].size]
        dense = [[x if x.flags.c_contiguous else x.copy("C") for x in arrays] for arrays in given]
        run(self.rule, dense, self._settings | varying)
        for originals, arrays in zip(given, dense, strict=True):
            for role, original in enumerate(originals):
                if role != _GRADS and arrays[role] is not original:
                    original[...] = arrays[role]

    def _trace_as_ops(self, updates: list[Tensor], reads: list[Tensor]) -> None:
        rule, settings = self.rule, self._settings
        factors: dict[str, Any] = rule.factors(**settings | dict.fromkeys(self._varying, 1.0))

        def work_out(_: Device, results: list[Array], __: list[Array], given: list[Array]) -> None:
            for at, value in enumerate(rule.factors(**settings | self._numbers(given)).values()):
                results[at][()] = value

        if varying := reads[: len(self._varying)]:
            specs = [spec_of((), updates[0].dtype, CPU)] * len(factors)
            made = issue_step(rule.name, work_out, reads=varying, results=specs)
            factors = dict(zip(factors, made, strict=True))
        for tensors in zip(*self._by_role(updates, reads), strict=True):
            rule.in_ops(*tensors, **settings | factors)

    def _by_role(self, updates: list[Any], reads: list[Any]) -> list[list[Any]]:
        count = len(reads) - len(self._varying)
        lists = [updates[start : start + count] for start in range(0, len(updates), count)]
        lists.insert(_GRADS, reads[-count:])
        return lists

    def _numbers(self, reads: list[Array]) -> dict[str, float]:
        given = zip(self._varying, reads, strict=False)
        return {label: self._number(label, each.item()) for label, each in given}

    def _number(self, label: str, value: Any) -> float:
        return common.number(self.rule.name, label, value, _LOWEST[label])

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


def _suit_a_graphs_own_fusion(updates: list[Tensor]) -> bool:
    """A graph runs plain ops on the CPU with nothing left to decide, or compiles them."""
    if not 0 < len(updates) <= _MOST_TRACED_AS_OPS or updates[0].device is not CPU:
        return False
    dtype = updates[0].dtype
    return dtype != np.float16 and all(x.dtype == dtype and x._view is None for x in updates)


def _place(tensor: Tensor) -> Hashable:
    layout = getattr(tensor._view, "layout", None)
    return tensor._buffer, 0 if layout is None else layout.offset


def _in_memory_order(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """A transposed or channels-last parameter needs no copy if the others are laid out alike."""
    param = arrays[0]
    if param.flags.c_contiguous:
        return arrays
    axes = sorted(range(param.ndim), key=lambda axis: -param.strides[axis])
    return tuple(each.transpose(axes) for each in arrays)


def _run_on_cpu(rule: Rule, slots: list[list[Array]], settings: dict[str, float]) -> None:
    batches = list(_batches(slots))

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

    common.share(run, len(batches))


def _batches(slots: list[list[Array]]) -> Iterator[list[list[Array]]]:
    """Large tensors in cache-sized blocks, and small ones together."""
    batch: list[list[Array]] = []
    elements = 0
    for arrays in slots:
        flat = [each.reshape(-1) for each in arrays]
        for start in range(0, flat[0].size, _BLOCK_ELEMENTS):
            if elements >= _BLOCK_ELEMENTS:
                yield batch
                batch, elements = [], 0
            batch.append([each[start : start + _BLOCK_ELEMENTS] for each in flat])
            elements += batch[-1][0].size
    yield batch
