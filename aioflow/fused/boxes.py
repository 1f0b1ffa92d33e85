"""Complete IoU (Zheng et al., 2020) of pairs of boxes, and its gradient."""

from __future__ import annotations

import functools
import numbers
from typing import Any

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.fused import boxes_cpu, boxes_cuda, common
from aioflow.tensor import Inputs, Op, Spec, Tensor, apply, as_tensors, issue_step, spec_of

_COST_OF_A_ROW = 16  # low enough for 1,024 rows to run in the caller, which is faster


def ciou(box1: Tensor, box2: Tensor, eps: float = 1e-7) -> Tensor:
    """The complete IoU `[n]` of `[n, 4]` boxes, given as centre x, centre y, width and height.

        iou   = overlap / (w1 h1 + w2 h2 - overlap + eps)
        v     = 4 / pi^2 (atan(w1 / h1) - atan(w2 / h2))^2
        alpha = v / (v + 1 - iou + eps)
        ciou  = iou - distance between centres^2 / (diagonal of the enclosing box^2 + eps) - alpha v

    A box with no height has a finite value and gradient. If it has no width either, w / h is 0.
    """
    return apply(CIOU, (box1, box2), {"eps": common.number("ciou", "eps", eps)})


def ciou_with_grad(
    box1: Tensor, box2: Tensor, eps: float = 1e-7, *, grad: Tensor | float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """`ciou`, and the gradients of `sum(grad * ciou)` for `box1` and `box2`.

    `grad` is a number, or a tensor of shape `[]` or `[n]`. `alpha` is held constant. Where two
    edges coincide, the gradient is split evenly between them, as in torch.
    """
    name = "ciou_with_grad"
    options: dict[str, Any] = {"eps": common.number(name, "eps", eps)}
    operands = [box1, box2]
    if isinstance(grad, numbers.Real):
        options["grad"] = float(grad)
    else:
        operands.append(grad)  # type: ignore[arg-type]
    operands = as_tensors(name, operands)
    inputs = Inputs(name, operands)
    plan = _PACKED.plan(inputs.device, inputs.operands, options)
    packed = plan.spec
    if packed.shape is None or plan.op is not _PACKED:
        # Only an op with a single result can have rows that depend on data, or widen bfloat16.
        # So that one packs the value and both gradients into nine columns.
        columns = apply(_PACKED, operands, options)
        return columns[:, 0], columns[:, 1:5], columns[:, 5:]
    rows = packed.shape[0]
    specs = [spec_of(shape, packed.dtype, inputs.device) for shape in ((rows,), *[(rows, 4)] * 2)]
    step = functools.partial(_step, **options)
    value, grad1, grad2 = issue_step(name, step, reads=operands, results=specs, cost=plan.cost)
    return value, grad1, grad2


def compute(
    device: Device, results: list[Array], box1: Array, box2: Array, grad: Array = 1.0, *, eps: float
) -> None:
    """Fill `results`: the value alone, or the value and both gradients."""
    (boxes_cpu if device is CPU else boxes_cuda).compute(results, box1, box2, grad, eps)


def _step(
    device: Device, results: list[Array], _: list[Array], reads: list[Array], **options: float
) -> None:
    compute(device, results, *reads, **options)


def _compute_packed(device: Device, out: Array, *reads: Array, **options: float) -> None:
    compute(device, [out[:, 0], out[:, 1:5], out[:, 5:]], *reads, **options)


def _packed_shape(box1: Shape, box2: Shape, weights: Shape = (), **_: float) -> Shape:
    rows = common.same_rows(box1, box2, 4)
    if weights not in ((), (rows,)):
        raise ValueError(f"grad must have shape () or ({rows},), not {weights}")
    return rows, 9


def _dtype(box1: Array, box2: Array, *weights: Array, **_: float) -> DType:
    for each in weights:
        common.same_float_dtype(box1, each)
    return common.same_float_dtype(box1, box2)


def _cost(result: Spec, box1: Spec, *_: Spec) -> int:
    return _COST_OF_A_ROW * box1.size // 4


CIOU = Op(
    "ciou",
    lambda box1, box2, eps: (common.same_rows(box1, box2, 4),),
    _dtype,
    lambda device, out, box1, box2, eps: compute(device, [out], box1, box2, eps=eps),
    cost=_cost,
)
_PACKED = Op("ciou_with_grad", _packed_shape, _dtype, _compute_packed, cost=_cost)
