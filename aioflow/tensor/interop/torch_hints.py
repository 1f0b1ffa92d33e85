"""Says what to do when a tensor reaches code that expects torch's.

Torch's own messages do not help: "argument 'input' must be Tensor, not Tensor".
"""

from __future__ import annotations

import sys
from typing import Any, Self

_HINT = (
    "this is an aioflow tensor, not torch's. Convert it with aioflow.torch.to_torch, or give the "
    'Loader or batch() output="torch"'
)
# What models and training loops call first. Not `detach` or `cpu`, by which libraries tell kinds.
METHODS = "contiguous cuda dim float half long numel permute to unsqueeze view".split()  # noqa: SIM905


def size_was_called() -> TypeError:
    return TypeError(f"size is a number, not a method: {_HINT}")


class MissingMethod:
    """For `hasattr` a tensor lacks it. A `__getattr__` would slow down every other attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: object, _: object = None) -> Self:
        if tensor is None:  # tools expect to get every name that `dir` lists for a class
            return self
        raise AttributeError(f"'Tensor' object has no attribute {self._name!r}: {_HINT}")


def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What torch can do with a tensor, such as take it for a number, it still does."""
    with sys.modules["torch"]._C.DisableTorchFunction():  # noqa: SLF001
        try:
            return function(*args, **kwargs or {})
        except TypeError as error:
            raise TypeError(f"{getattr(function, '__name__', function)}(): {_HINT}") from error
