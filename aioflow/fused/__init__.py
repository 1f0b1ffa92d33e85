"""Hand-fused ops: each is one instruction on the CPU and one kernel on a GPU."""

from aioflow.fused.boxes import ciou, ciou_with_grad
from aioflow.fused.offsets import target_offsets
from aioflow.fused.optimizers import adamw_step, sgd_step

__all__ = ["adamw_step", "ciou", "ciou_with_grad", "sgd_step", "target_offsets"]
