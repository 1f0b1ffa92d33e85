"""What ops accept in a tensor's place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow import devices
from aioflow.tensor import dispatch, importing
from aioflow.tensor.ops import Op
from aioflow.tensor.tensor import Tensor

TensorLike = Tensor | NDArray[Any] | complex


def as_array(x: TensorLike) -> TensorLike:
    """For the places where an array's methods are needed, or CuPy takes no Python number."""
    return x if not isinstance(x, (int, float, complex)) else np.asarray(x)


def as_tensors(caller: str, values: Iterable[Any]) -> list[Tensor]:
    """Host data goes to the device of the first tensor."""
    given = list(values)
    device = devices.find(next((each.device for each in given if isinstance(each, Tensor)), None))
    return [x if isinstance(x, Tensor) else importing.from_host(caller, x, device) for x in given]


def call(op: Op, /, *values: Any, **params: Any) -> Tensor:
    """Apply an op that needs every operand to be an array."""
    return dispatch.apply(op, [as_array(each) for each in values], params)
