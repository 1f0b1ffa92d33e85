"""`af.fused` for torch tensors, on their own memory.

These behave as torch's ops do: on the CPU they return when done, and on a GPU they launch on
torch's current stream.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.fused import boxes, common, offsets, optimizers
from aioflow.fused.multi_tensor import Update
from aioflow.runtime import get_options, state, type_name
from aioflow.tensor import Layout, Op, spec_of

__all__ = ["adamw_step", "ciou", "sgd_step", "target_offsets"]

_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


def target_offsets(gxy: torch.Tensor, gxi: torch.Tensor, g: float) -> torch.Tensor:
    """As `af.fused.target_offsets`."""
    return _apply(offsets.TARGET_OFFSETS, gxy, gxi, offsets.options(g), torch.bool)


def ciou(box1: torch.Tensor, box2: torch.Tensor, eps: float = 1e-7) -> torch.Tensor:
    """As `af.fused.ciou`. Autograd differentiates it, once."""
    eps = common.number("ciou", "eps", eps)
    value: torch.Tensor = _Ciou.apply(box1, box2, eps)  # type: ignore[no-untyped-call]
    return value


def sgd_step(
    params: Iterable[torch.Tensor],
    grads: Iterable[torch.Tensor],
    momenta: Iterable[torch.Tensor] | None = None,
    *,
    lr: float | torch.Tensor,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> None:
    """As `af.fused.sgd_step`. Autograd does not record it."""
    _update(
        optimizers.sgd(params, grads, momenta, _host_scalar(lr), momentum, weight_decay, nesterov)
    )


def adamw_step(
    params: Iterable[torch.Tensor],
    grads: Iterable[torch.Tensor],
    exp_avgs: Iterable[torch.Tensor],
    exp_avg_sqs: Iterable[torch.Tensor],
    *,
    step: int | torch.Tensor,
    lr: float | torch.Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """As `af.fused.adamw_step`. Autograd does not record it."""
    lists = params, grads, exp_avgs, exp_avg_sqs
    _update(
        optimizers.adamw(*lists, _host_scalar(step), _host_scalar(lr), betas, eps, weight_decay)
    )


class _Ciou(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box1: torch.Tensor, box2: torch.Tensor, eps: float) -> torch.Tensor:
        value = _apply(boxes.CIOU, box1, box2, {"eps": eps}, None)
        ctx.save_for_backward(box1, box2)
        ctx.eps = eps
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        box1, box2 = ctx.saved_tensors
        value, grad1, grad2 = (box1.new_empty(each.shape) for each in (grad, box1, box2))
        with _arrays("ciou", (box1, box2, grad, value, grad1, grad2)) as (device, arrays):
            boxes.compute(device, arrays[3:], *arrays[:3], eps=ctx.eps)
        return grad1, grad2, None


def _apply(
    op: Op, first: Any, second: Any, options: dict[str, float], dtype: torch.dtype | None
) -> torch.Tensor:
    specs = [spec_of(*_shape_and_dtype(op.name, each), CPU) for each in (first, second)]
    out: torch.Tensor = first.new_empty(op.plan(CPU, specs, options).spec.shape, dtype=dtype)
    with _arrays(op.name, (out, first, second)) as (device, arrays):
        op.compute(device, *arrays, **options)
    return out


def _update(update: Update) -> None:
    updates, reads = update.take_tensors(torch.Tensor, _address)
    name = update.rule.name
    for each in updates:
        shape, _ = _shape_and_dtype(name, each)
        if each.layout is torch.strided and Layout(0, shape, each.stride()).repeats_elements:
            raise ValueError(f"{name}: an expanded tensor cannot be updated")
    if updates:
        with _arrays(name, [*updates, *reads]) as (device, arrays):
            update.compute(device, [], arrays[: len(updates)], arrays[len(updates) :])
        # So that a backward pass that needs the old values fails, as it does after torch's steps.
        torch.autograd.graph.increment_version(updates)


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if tensor.layout is torch.strided else id(tensor)


def _host_scalar(setting: Any) -> Any:
    """torch keeps step counts on the CPU, wherever the parameters are."""
    on_host = isinstance(setting, torch.Tensor) and setting.is_cpu and not setting.ndim
    return setting.item() if on_host else setting


def _shape_and_dtype(caller: str, tensor: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{caller}: expected a torch tensor, not {type_name(tensor, qualify_ours=True)}"
        )
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{caller}: not defined for {tensor.dtype}; use float16, 32 or 64")
    return tuple(tensor.shape), np.dtype(_FLOATS[tensor.dtype])


@contextlib.contextmanager
def _arrays(caller: str, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[Device, list[Array]]]:
    place = tensors[0].device
    for each in tensors:
        if each.device != place:
            raise ValueError(f"{caller}: tensors are on {place} and {each.device}")
        if each.layout is not torch.strided:
            raise TypeError(f"{caller}: tensors must be dense, not {each.layout}")
    if place.type == "cpu":
        if not state.started:  # large ops use the session's threads
            get_options()
        yield CPU, [each.detach().numpy() for each in tensors]
        return
    if place.type != "cuda":
        raise ValueError(f"{caller}: tensors must be on the CPU or a CUDA GPU, not {place}")
    gpu = devices.find(str(place))
    from aioflow.devices.cuda import external_stream

    with external_stream.on_stream(place.index, torch.cuda.current_stream(place).cuda_stream):
        yield gpu, [external_stream.borrow(each.detach()) for each in tensors]
