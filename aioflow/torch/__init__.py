"""torch modules and tensors on aioflow. Autograd and layers stay torch's.

Importing it registers the `torch.distributed` back end "aioflow".
"""

try:
    import torch as _torch
except ModuleNotFoundError as _missing:
    _missing.add_note("aioflow.torch needs PyTorch; install aioflow with the `torch` extra")
    raise

from aioflow.torch import fused
from aioflow.torch.fused import adamw_step, ciou, sgd_step, target_offsets
from aioflow.torch.parallel import DistributedDataParallel
from aioflow.torch.tensors import from_torch, to_torch
from aioflow.torch.work import submit

__all__ = [
    "DistributedDataParallel",
    "adamw_step",
    "ciou",
    "from_torch",
    "fused",
    "sgd_step",
    "submit",
    "target_offsets",
    "to_torch",
]

if _torch.distributed.is_available():
    from aioflow.torch.backend import rendezvous as _rendezvous

    _rendezvous.register()
