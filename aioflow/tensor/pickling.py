"""Tensors in pickles, which outlive the layout of our modules."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from aioflow import devices
from aioflow.devices import CPU
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.ops import creation, random, sorting

# Pickles from version 0.1.0 name functions and classes by these modules of `aioflow.tensor`.
_FORMER_MODULES = """
    arranging combining contracting creation elementwise everyday interchange neural random
    reductions scans searching signals sorting statistics tensor views
"""


def reduce(x: Tensor) -> tuple[Any, ...]:
    """Blocks for the value. On the usual GPU it is stored as "auto", so that it loads anywhere."""
    usual_gpu = x.device is not CPU and x.device is devices.find("auto")
    return partial(creation.asarray, device="auto" if usual_gpu else x.device.name), (x.numpy(),)


def keep_names_stable() -> None:
    creation.asarray.__module__ = "aioflow"
    homes = {"random": random, "sorting": sorting}  # these have names that `aioflow` lacks
    for name in _FORMER_MODULES.split():
        sys.modules[f"aioflow.tensor.{name}"] = homes.get(name, sys.modules["aioflow"])
