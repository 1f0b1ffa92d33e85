"""Hand-fused ops: each is one instruction on the CPU and one kernel on a GPU.

They take float16, float32 or float64, with any strides, and give no floating-point warnings. Wrong
shapes, mixed dtypes and bad settings raise at the call. float16 is computed in float32 and rounded
once; its AdamW state loses small squared gradients, so use a larger `eps`.

An optimizer step copies tensors that have gaps. The tensors that it updates must not overlap, and
only those that start at the same element are detected. On a GPU it takes one kernel for each dtype
and each 100 parameters.
"""

from aioflow.fused.boxes import ciou, ciou_with_grad
from aioflow.fused.offsets import target_offsets
from aioflow.fused.optimizers import adamw_step, sgd_step

__all__ = ["adamw_step", "ciou", "ciou_with_grad", "sgd_step", "target_offsets"]
