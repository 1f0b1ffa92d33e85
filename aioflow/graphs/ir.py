"""A traced function: nodes that read and write slots, in program order."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from aioflow.devices import Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import Callsite
from aioflow.tensor import OPS, Layout, Op, Scalar, Spec, Tensor, shapes

SMALL_ELEMENTS = 1 << 14  # up to here, starting a call of NumPy is much of its time


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """Stands for a buffer. Each call has its own, unless it is captured."""

    spec: Spec
    external: bool = False  # an argument or a captured tensor: it outlives the call
    captured: Tensor | None = None
    planned: bool = False  # a temporary of one task, at a fixed place in the graph's own memory


class Late(NamedTuple):
    """A view of something whose shape depends on data."""

    parent: Late | Layout | None
    take: Callable[[Array], Array]


class Ref(NamedTuple):
    """A slot, or a view of one."""

    slot: Slot
    view: Late | Layout | None
    shape: Shape | None
    dtype: DType | None

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    @property
    def known(self) -> bool:
        return self.shape is not None and self.dtype is not None and type(self.view) is not Late


class Drawn(NamedTuple):
    """The key of a random op, which each call takes anew."""

    position: int


class Scratch(NamedTuple):
    """An array that a kernel has to itself on each stream. It starts as zeros."""

    size: int
    dtype: DType


Operand = Ref | Scalar | Drawn | Scratch


class Kind(enum.Enum):
    MAP = enum.auto()  # elementwise
    REDUCE = enum.auto()
    FILL = enum.auto()  # any other op that writes into its targets
    MAKE = enum.auto()  # an op that returns its result
    USER = enum.auto()  # the same, for an `@af.op`
    CALL_OUT = enum.auto()


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """`function` gets the targets' arrays, unless it returns its result, and then the operands'."""

    kind: Kind
    label: str  # what the user called it: the copy that ends `exp(x, out=y)` is labelled "exp"
    device: Device
    function: Callable[..., Any]
    targets: list[Ref]
    operands: list[Operand]
    made: int  # how many of the first targets are new slots
    origin: Callsite
    cost: int  # an estimate in nanoseconds, as in a plan
    op: Op | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    overwrites: bool = False  # whether it sets all of a target without reading it
    identity: Hashable = None  # equal for nodes that give the same from the same operands
    errors: dict[str, Any] | None = None  # an `np.errstate` entered by the traced function
    refs: list[Ref] = dataclasses.field(init=False)  # the operands that are tensors

    def __post_init__(self) -> None:
        self.set_operands(self.operands)

    @property
    def op_name(self) -> str:
        """What it computes; empty unless that is a row of the op table."""
        return "" if self.op is None else self.op.name

    def set_operands(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.refs = [each for each in operands if type(each) is Ref]

    def reads(self) -> list[Slot]:
        """The slots whose earlier values matter to it."""
        updated = () if self.overwrites else self.targets[self.made :]
        return [each.slot for each in (*self.refs, *updated)]


def whole(slot: Slot) -> Ref:
    return Ref(slot, None, slot.spec.shape, slot.spec.dtype)


def slots_of(nodes: Iterable[Node]) -> dict[Slot, None]:
    """All that they touch, in order of first use."""
    return {ref.slot: None for node in nodes for ref in (*node.refs, *node.targets)}


def dependencies(nodes: Sequence[Node]) -> list[dict[int, bool]]:
    """For each node, the earlier ones that it must follow, and whether the two meet only on the
    very same elements."""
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


def domain(node: Node) -> Shape:
    """The shape that an elementwise op or a reduction runs over."""
    return (node.refs if node.kind is Kind.REDUCE else node.targets)[0].shape or ()


def reduced_axes(node: Node) -> Shape:
    return tuple(sorted(shapes.axes_of(node.params["axis"], len(domain(node)))))


def products(node: Node) -> int | None:
    """How many multiplications it takes, if it is a matrix product of known shapes."""
    if node.op is not OPS["matmul"] or node.kind is not Kind.FILL:
        return None
    return node.targets[0].size * (node.refs[0].shape or (1,))[-1]
