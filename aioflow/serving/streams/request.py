"""What a step function is given."""

from __future__ import annotations

import dataclasses
from typing import Any, Generic, TypeVar

import numpy as np

from aioflow.runtime import PLAIN, tree_map, type_name
from aioflow.serving.core.calls import copy_array, foreign_array_types
from aioflow.tensor import Tensor

Item = TypeVar("Item")


@dataclasses.dataclass(slots=True)
class Output:
    """A request's `emit`, `finish` and `fail` calls in this step. Owned by the step's thread."""

    values: list[Any] = dataclasses.field(default_factory=list)
    finished: bool = False
    error: BaseException | None = None


class Request(Generic[Item]):
    """One caller of a streaming function, as its steps and `on_leave` see it."""

    __slots__ = ("__weakref__", "_output", "item", "slot", "state", "steps")

    def __init__(self, item: Item, slot: int, output: Output) -> None:
        self.item = item
        """What the caller passed."""
        self.slot = slot
        """A number below `max_size` that no other request has until `on_leave` has returned."""
        self.steps = 0
        """How many steps it has been in before this one."""
        self.state: Any = None
        """The function's to use."""
        self._output = output

    def emit(self, value: Any) -> None:
        """Give the caller a value, once this step has succeeded and any tensors in it are ready.

        Later steps may run before it is read, so tensors and arrays (ours, NumPy's, torch's and
        CuPy's) are copied, also inside lists, tuples and dicts. Anything else passes as it is.
        """
        if self._output.error is None:
            self._output.values.append(value if type(value) in PLAIN else _snapshot(value))

    def finish(self) -> None:
        """End the caller's loop after this step's values."""
        self._output.finished = True

    def fail(self, error: BaseException) -> None:
        """Raise `error` in the caller after the values emitted so far. Other requests go on."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail: expected an exception, not {type_name(error)}")
        if self._output.error is None:
            self._output.error = error

    def __repr__(self) -> str:
        return f"<Request in slot {self.slot} after {self.steps} step(s)>"


def _snapshot(value: Any) -> Any:
    return tree_map(copy_array, value, (Tensor, np.ndarray, *foreign_array_types()))
