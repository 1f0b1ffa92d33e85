"""Tensors that pass between torch and aioflow on the same memory."""

from __future__ import annotations

import numpy as np
import torch
from torch.utils import dlpack

from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import Array
from aioflow.runtime import type_name
from aioflow.tensor import Tensor, View, from_dlpack


def from_torch(t: torch.Tensor) -> Tensor:
    """An aioflow tensor on the memory of `t`. Autograd does not follow it.

    On a GPU, our ops wait for the work on torch's current stream.
    """
    if not isinstance(t, torch.Tensor):
        raise TypeError(
            f"from_torch: expected a torch tensor, not {type_name(t, qualify_ours=True)}"
        )
    return from_dlpack(t.detach().resolve_conj().resolve_neg())


def to_torch(t: Tensor) -> torch.Tensor:
    """A torch tensor on the memory of `t`, or on a copy if an axis of `t` runs backwards.

    Blocks until earlier work on it is done or, on a GPU, launched.
    """
    if not isinstance(t, Tensor):
        raise TypeError(
            f"to_torch: expected an aioflow tensor, not {type_name(t, qualify_ours=True)}"
        )
    view = t._view
    forwards = view is None or (isinstance(view, View) and min((0, *view.layout.strides)) == 0)
    return dlpack.from_dlpack(t if forwards else t.__copy__())


def wrapped(array: Array) -> torch.Tensor:
    """A torch tensor on a NumPy or CuPy array, for use inside an instruction."""
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if not isinstance(array, np.ndarray):
        return dlpack.from_dlpack(array)
    try:
        array.flags.writeable = True  # torch has no read-only tensors
    except ValueError:
        array = array.copy()
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
