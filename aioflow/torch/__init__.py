"""torch modules and tensors on aioflow. Autograd and layers stay torch's.

Importing it registers the `torch.distributed` back end "aioflow". It differs from gloo in these
corners:

- Shapes that differ are a mismatch even if the sizes are equal. Axes of length 1 are ignored.
- A `recv` of another size or dtype than its message is a mismatch on the receiver, where gloo
  would fill part of a larger tensor.
- Calls are compared within a group, so only the timeout names ranks that wait in different groups,
  or one that waits in a `recv`.
- On three or more ranks, floats may be added in another order, which changes a sum's last bit.
- Sparse tensors are reduced as dense ones.
- torch allows `monitored_barrier` only on gloo. Here `barrier` names the late ranks too.
- With "cpu:aioflow,cuda:nccl", torch gives every device to aioflow. For NCCL beside it, use
  `new_group(backend="nccl")`.
- CUDA tensors go through `af.dist` to NCCL, and `wait()` blocks the host. This has never run.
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
