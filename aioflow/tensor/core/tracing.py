"""What a graph is told while its function is traced. Ops then record themselves and run nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from aioflow.devices import Device
from aioflow.devices.interface import Array
from aioflow.tensor.core.spec import Spec

if TYPE_CHECKING:
    from aioflow.tensor.core.op import Plan
    from aioflow.tensor.core.tensor import Tensor

# Gets the device, then lists of arrays: the results to fill, those to update, those to read.
Compute = Callable[[Device, list[Array], list[Array], list[Array]], object]


class Tracer(Protocol):
    def call_out(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        reads: Sequence[Tensor],
        updates: Sequence[Tensor],
        results: Sequence[Spec],
    ) -> list[Tensor]:
        """Record a call that issues work of its own, such as a collective.

        Every call of the graph makes `function(*reads, *updates)` on the caller, in program order,
        with tensors that may be pending. It returns one new tensor for each of `results`.
        """

    def each_call(self, action: Callable[[], object]) -> None:
        """Have every call of the graph begin with `action()`, on the caller."""

    def refuse(self, what: str) -> NoReturn:
        """Raise for something that a graph cannot repeat, such as "read a tensor's value"."""

    def apply(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> Tensor: ...

    def write(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> None:
        """An `Update`, whose target is the last of `values`."""

    def step(
        self,
        name: str,
        compute: Compute,
        device: Device,
        values: Sequence[Any],
        updated: int,
        results: Sequence[Spec],
    ) -> list[Tensor]: ...

    def custom(self, name: str, call: Callable[[], Any], spec: Spec) -> Tensor:
        """A user's op, as a `functools.partial` with tensors among its arguments."""

    def draw(
        self, name: str, fill: Callable[[Array, Any], object], key: Callable[[], Any], spec: Spec
    ) -> Tensor:
        """A random op: `fill(out, key())`, with the key taken anew by each call."""

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        """Host data, which `make` turns into a tensor once."""


tracer: ContextVar[Tracer | None] = ContextVar("aioflow.tracer", default=None)
