"""Gives `af.dist` the memory of torch's tensors, with no copy."""

from __future__ import annotations

import weakref

import numpy as np
import torch

from aioflow._platform import move_to_huge_pages
from aioflow.devices.dtypes import load_bfloat16
from aioflow.tensor import Tensor, from_dlpack, share_host
from aioflow.torch.heap import keep_freed_memory

_LARGE_BYTES = 4 << 20
# How many calls each large storage has been in. A count that a race loses does no harm.
_uses: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def share(t: torch.Tensor) -> Tensor:
    t = t.detach()
    if is_float8(t):
        t = t.view(torch.uint8)
    if not t.is_cpu:
        return from_dlpack(t)
    if t.nbytes >= _LARGE_BYTES:
        _count_use(t)
    # Not `t.numpy()`, after which torch refuses to resize the storage, as FSDP does.
    if t.dtype is torch.bfloat16:
        return share_host(np.from_dlpack(t.view(torch.int16)).view(load_bfloat16()), None)
    return share_host(np.from_dlpack(t), None)


def is_float8(t: torch.Tensor) -> bool:
    return t.element_size() == 1 and t.is_floating_point()


def _count_use(t: torch.Tensor) -> None:
    """Another rank reads huge pages much faster. Memory in its second call tends to be a bucket."""
    storage = t.untyped_storage()
    _uses[storage] = uses = _uses.get(storage, 0) + 1
    if uses == 2 and t.is_contiguous():
        move_to_huge_pages(t.data_ptr(), t.nbytes)
        keep_freed_memory()
