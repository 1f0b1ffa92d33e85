"""The intermediate representation: nodes that read and write slots, in program order.

- A slot stands for one buffer, and a ref is a slot or a view of one.
- A node is one op.
- A region is a group of nodes that are fused into one call (`passes/fusion.py`).
- A task is a list of regions that run as one instruction (`passes/partition.py`).
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import Callsite, add_note, format_stack
from aioflow.tensor import OPS, Layout, Op, Scalar, Spec, Tensor, shapes

SMALL_ELEMENTS = 1 << 14  # up to this size, NumPy's overhead per call is much of an op's time


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """Stands for a buffer: another in each call, unless the function captured the tensor."""

    spec: Spec
    external: bool = False  # an argument or a captured tensor: it outlives the call
    captured: Tensor | None = None  # one that the function reached other than as an argument
    planned: bool = False  # a temporary of one task, at a fixed offset in the graph's workspace


class DynamicView(NamedTuple):
    """A view of a tensor whose shape depends on data, which is taken anew in each call."""

    parent: DynamicView | Layout | None
    take: Callable[[Array], Array]


class Ref(NamedTuple):
    """A slot, or a view of one."""

    slot: Slot
    view: DynamicView | Layout | None
    shape: Shape | None
    dtype: DType | None

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    @property
    def is_static(self) -> bool:
        """Whether its shape, dtype and layout are known at compile time."""
        known = self.shape is not None and self.dtype is not None
        return known and type(self.view) is not DynamicView


class RandomKey(NamedTuple):
    """The key of a random op, by its position among the keys that each call draws."""

    position: int


class Scratch(NamedTuple):
    """A kernel's private array, one for each stream. It starts as zeros."""

    size: int
    dtype: DType


Operand = Ref | Scalar | RandomKey | Scratch


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    REDUCE = enum.auto()
    FILLS_TARGETS = enum.auto()  # any other op that writes into arrays that it is given
    RETURNS_RESULT = enum.auto()  # an op that allocates its own result
    CUSTOM = enum.auto()  # an `@af.op`, which does so too
    CALL_OUT = enum.auto()  # a function that issues its own work, such as a collective


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """`function` gets the targets' arrays, unless it returns its result, and then the operands'."""

    kind: Kind
    label: str  # what the user called it: the copy that ends `exp(x, out=y)` is labelled "exp"
    device: Device
    function: Callable[..., Any]
    targets: list[Ref]  # its results, and then what it updates in place
    operands: list[Operand]
    num_results: int
    callsite: Callsite
    cost: int  # estimated nanoseconds
    op: Op | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    overwrites: bool = False  # whether it sets all of a target without reading it
    cse_key: Hashable = None  # equal for nodes that give the same result from the same operands
    errstate: dict[str, Any] | None = None  # an `np.errstate` entered by the traced function
    refs: list[Ref] = dataclasses.field(init=False)  # the operands that are tensors

    def __post_init__(self) -> None:
        self.set_operands(self.operands)

    @property
    def op_name(self) -> str:
        """The name of its row in the op table, or "" if it has none."""
        return "" if self.op is None else self.op.name

    def set_operands(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.refs = [each for each in operands if type(each) is Ref]

    def reads(self) -> list[Slot]:
        """The slots whose earlier values matter to it."""
        updated = () if self.overwrites else self.targets[self.num_results :]
        return [each.slot for each in (*self.refs, *updated)]

    def with_errstate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` under the `np.errstate` that was in force when this node was traced."""
        return function if self.errstate is None else np.errstate(**self.errstate)(function)

    def annotate(self, error: BaseException) -> None:
        """Add to an error in a replay the line at which this node was traced."""
        where = format_stack(self.callsite) or "  an unrecorded line"
        add_note(error, f"In a graph, {self.label!r} was traced at:\n{where}")


def ref_to(slot: Slot) -> Ref:
    return Ref(slot, None, slot.spec.shape, slot.spec.dtype)


def slots_of(nodes: Iterable[Node]) -> dict[Slot, None]:
    """The slots that they read or write, in order of first use."""
    return {ref.slot: None for node in nodes for ref in (*node.refs, *node.targets)}


def dependencies(nodes: Sequence[Node]) -> list[dict[int, bool]]:
    """For each node, the earlier ones that it must follow, by index.

    The value is True if the two use their common slots through the same views, which fusion needs.
    """
    writers: dict[Slot, list[tuple[int, Ref]]] = {}
    readers: dict[Slot, list[tuple[int, Ref]]] = {}
    found = []
    for index, node in enumerate(nodes):
        before: dict[int, bool] = {}
        for ref in node.refs:
            for earlier, theirs in writers.get(ref.slot, ()):
                before[earlier] = before.get(earlier, True) and theirs == ref
        for ref in node.targets:
            for earlier, theirs in (*writers.get(ref.slot, ()), *readers.get(ref.slot, ())):
                before[earlier] = before.get(earlier, True) and theirs == ref
        for ref in node.refs:
            readers.setdefault(ref.slot, []).append((index, ref))
        for ref in node.targets:
            writers[ref.slot], readers[ref.slot] = [(index, ref)], []
        found.append(before)
    return found


def iteration_shape(node: Node) -> Shape:
    """The shape that an elementwise op or a reduction runs over."""
    return (node.refs if node.kind is Kind.REDUCE else node.targets)[0].shape or ()


def reduced_axes(node: Node) -> Shape:
    return tuple(sorted(shapes.axes_of(node.params["axis"], len(iteration_shape(node)))))


def matmul_size(node: Node) -> int | None:
    """How many multiplications it takes, if it is a matrix product of known shapes."""
    if node.op is not OPS["matmul"] or node.kind is not Kind.FILLS_TARGETS:
        return None
    return node.targets[0].size * (node.refs[0].shape or (1,))[-1]
