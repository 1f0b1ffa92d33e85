"""Optimizer steps on many tensors at once, with the arithmetic of `torch.optim`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from aioflow.devices.interface import Array
from aioflow.fused import common
from aioflow.fused.multi_tensor import Rule, Update
from aioflow.tensor import Tensor


def sgd_step(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    momenta: Iterable[Tensor] | None = None,
    *,
    lr: float | Tensor,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> None:
    """Update `params` in place. With `momentum`, also `momenta`, which start as zeros."""
    sgd(params, grads, momenta, lr, momentum, weight_decay, nesterov).issue()


def adamw_step(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    exp_avgs: Iterable[Tensor],
    exp_avg_sqs: Iterable[Tensor],
    *,
    step: int | Tensor,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """Update `params` and the two averages, which start as zeros, in place.

    `step` is the number of this step, from 1. It is only read: the caller counts. The range
    of a tensor `step` or `lr` is checked when the step runs on the CPU, and never on a GPU.
    """
    adamw(params, grads, exp_avgs, exp_avg_sqs, step, lr, betas, eps, weight_decay).issue()


def sgd(
    params: Any, grads: Any, momenta: Any, lr: Any, momentum: Any, decay: Any, nesterov: bool
) -> Update:
    name, lists = "sgd_step", {"params": params, "grads": grads}
    settings = {"lr": lr, "decay": common.number(name, "weight_decay", decay)}
    if common.number(name, "momentum", momentum):
        if momenta is None:
            raise ValueError(f"{name}: momentum needs momenta, a tensor of zeros for each param")
        settings |= {"momentum": float(momentum), "nesterov": float(bool(nesterov))}
        return Update(_SGD_WITH_MOMENTUM, lists | {"momenta": momenta}, settings)
    if nesterov:
        raise ValueError(f"{name}: nesterov needs a momentum above 0")
    return Update(_SGD, lists, settings)


def adamw(
    params: Any,
    grads: Any,
    exp_avgs: Any,
    exp_avg_sqs: Any,
    step: Any,
    lr: Any,
    betas: Any,
    eps: Any,
    decay: Any,
) -> Update:
    name = "adamw_step"
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"{name}: betas must be a pair of numbers, not {betas!r}")
    lists = {"params": params, "grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    settings = {
        "lr": lr,
        "step": step,
        "beta1": common.number(name, "betas[0]", betas[0], high=1),
        "beta2": common.number(name, "betas[1]", betas[1], high=1),
        "eps": common.number(name, "eps", eps),
        "decay": common.number(name, "weight_decay", decay),
    }
    return Update(_ADAMW, lists, settings)


def _sgd(param: Array, grad: Array, *, lr: float, decay: float) -> None:
    param -= lr * (grad + decay * param if decay else grad)


def _sgd_with_momentum(
    param: Array,
    grad: Array,
    m: Array,
    *,
    lr: float,
    decay: float,
    momentum: float,
    nesterov: float,
) -> None:
    if decay:
        grad = grad + decay * param
    m *= momentum
    m += grad
    param -= lr * (grad + momentum * m if nesterov else m)


def _sgd_factors(*, lr: float, **_: float) -> dict[str, float]:
    return {"lr": lr}


def _adamw_factors(
    *, lr: float, step: float, beta1: float, beta2: float, eps: float, decay: float
) -> dict[str, float]:
    """The bias correction of `v` is folded into `eps` and the step size, which saves a pass."""
    correction = math.sqrt(1 - beta2**step)
    step_size = lr * correction / (1 - beta1**step)
    return {"scaled_eps": eps * correction, "step_size": step_size, "decay_factor": 1 - lr * decay}


def _adamw(param: Array, grad: Array, m: Array, v: Array, **settings: float) -> None:
    scaled_eps, step_size, decay_factor = _adamw_factors(**settings).values()
    scratch = grad - m
    scratch *= 1 - settings["beta1"]
    m += scratch
    np.multiply(grad, 1 - settings["beta2"], scratch)
    scratch *= grad
    v *= settings["beta2"]
    v += scratch
    np.sqrt(v, scratch)
    scratch += scaled_eps
    np.divide(m, scratch, scratch)
    scratch *= step_size
    if settings["decay"]:
        param *= decay_factor
    param -= scratch


def _adamw_in_ops(param: Array, grad: Array, m: Array, v: Array, **numbers: Any) -> None:
    m += (grad - m) * (1 - numbers["beta1"])
    v *= numbers["beta2"]
    v += grad * (1 - numbers["beta2"]) * grad
    if numbers["decay"]:
        param *= numbers["decay_factor"]
    param -= m / (np.sqrt(v) + numbers["scaled_eps"]) * numbers["step_size"]


_DECAYED = "Real g = decay ? grad + Real(decay) * param : grad;"
_SGD = Rule(
    "sgd_step",
    ("param", "grad"),
    _sgd,
    "",
    f"{_DECAYED} param -= Real(lr) * g;",
    _sgd_factors,
    _sgd,
)
_SGD_WITH_MOMENTUM = Rule(
    "sgd_step",
    ("param", "grad", "m"),
    _sgd_with_momentum,
    "",
    f"""{_DECAYED}
    m = Real(momentum) * m + g;
    param -= Real(lr) * (nesterov ? g + Real(momentum) * m : m);""",
    _sgd_factors,
    _sgd_with_momentum,
)
_ADAMW = Rule(
    "adamw_step",
    ("param", "grad", "m", "v"),
    _adamw,
    """double correction = sqrt(1 - pow(beta2, step));
    Real scaled_eps = eps * correction;
    Real step_size = lr * correction / (1 - pow(beta1, step));""",
    """m += Real(1 - beta1) * (grad - m);
    v = Real(beta2) * v + Real(1 - beta2) * grad * grad;
    param = Real(1 - lr * decay) * param - m / (sqrt(v) + scaled_eps) * step_size;""",
    _adamw_factors,
    _adamw_in_ops,
)
