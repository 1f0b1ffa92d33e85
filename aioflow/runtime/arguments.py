"""Finds the tensors and instructions in a call's arguments, and swaps in their values to run it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final

from mypy_extensions import mypyc_attr

from aioflow.runtime.core.node import Node
from aioflow.runtime.core.record import HEAVY_BYTES, Record, Weight
from aioflow.runtime.errors import type_name
from aioflow.runtime.instruction import Instruction, Resource
from aioflow.runtime.pytree import MAPPED, PLAIN, TreeMapper, builder_like

_Instruction: Final[Any] = Instruction
# One record for each large host object in the queue, however many instructions carry it.
_host_records: Final[Any] = weakref.WeakValueDictionary()


@mypyc_attr(weakrefs=True)
class Operand:
    """The base class of tensors: all that the runtime uses of one, besides its `device`."""

    __slots__ = ("__weakref__",)

    def _record(self, write: bool = False) -> Record:
        raise NotImplementedError

    def _loader(self, writable: bool) -> Callable[[], Any]:
        """A function that gives its array when the instruction runs. It must not hold `self`."""
        raise NotImplementedError


class Late:
    """An argument whose value exists only when the instruction runs."""

    __slots__ = ("load",)

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load


class Binding(TreeMapper):
    """Collects one call's dependencies: records read and written, input nodes and futures."""

    __slots__ = ("futures", "inputs", "operands", "reads", "writes")

    def __init__(self) -> None:
        self.reads: list[Record] = []
        self.writes: list[Record] = []
        self.inputs: list[Node] = []
        self.futures: tuple[Any, ...] = ()
        self.operands: list[Any] = []

    def declare(self, things: Any, write: bool) -> None:
        """Add what the user listed in `reads` or `writes`. Declare writes before calling `scan`."""
        if type(things) is not list and type(things) is not tuple and _is_single_item(things):
            things = (things,)
        for thing in things:
            if isinstance(thing, Record):
                (self.writes if write else self.reads).append(thing)
            elif isinstance(thing, Operand):
                # Nothing says that a function replaces all of a tensor, so it also reads it.
                record = thing._record(write)
                self.reads.append(record)
                self.operands.append(thing)
                if write:
                    self.writes.append(record)
            elif isinstance(thing, _Instruction) and not write:
                self.inputs.append(node_of(thing))
            elif is_future(thing) and not write:
                self.futures += (thing,)
            else:
                raise TypeError(
                    f"submit: {'writes' if write else 'reads'} takes tensors and resources, not "
                    f"{type_name(thing)}; let an af.Resource stand for it"
                )

    def scan(self, value: Any) -> Any:
        """Note the tensors and instructions in `value`. Returns what `load` turns into the
        argument at run time."""
        return self.visit(value, ())

    def visit(self, value: Any, path: tuple[int, ...]) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if kind is _Instruction:
            node = node_of(value)
            self.inputs.append(node)
            return node
        if isinstance(value, Operand):
            record = value._record(False)
            self.reads.append(record)
            self.operands.append(value)
            return Late(value._loader(record in self.writes))
        if isinstance(value, MAPPED):
            children = self.visit_children(value, path)
            if children is None:  # passed on as it is, so that the function can fill it
                return value
            return Late(partial(_rebuild, builder_like(value), children))
        self._weigh(value)
        return value

    def _weigh(self, value: Any) -> None:
        """Count a large host argument, such as a NumPy array, towards back-pressure."""
        if isinstance(value, (bytes, bytearray)):
            nbytes: Any = len(value)
        else:  # asked of the type first, so that no proxy's __getattr__ runs
            nbytes = getattr(value, "nbytes", 0) if hasattr(type(value), "nbytes") else 0
        if isinstance(nbytes, int) and nbytes >= HEAVY_BYTES:
            record = _host_records.get(id(value))
            if record is None:
                record = _host_records[id(value)] = Resource("argument")
                record.weight = Weight(nbytes, True)
            self.reads.append(record)


def node_of(instruction: Any) -> Node:
    node: Node = instruction._node  # noqa: SLF001
    return node


def is_future(thing: Any) -> bool:
    return asyncio.isfuture(thing) or isinstance(thing, concurrent.futures.Future)


def load(argument: Any) -> Any:
    if isinstance(argument, Node):
        return argument.value
    return argument.load() if isinstance(argument, Late) else argument


def call_loaded(function: Any, *arguments: Any) -> Any:
    """Call `function` with the arguments, all as `Binding.scan` gave them."""
    return load(function)(*[load(each) for each in arguments])


def _is_single_item(things: Any) -> bool:
    return (
        isinstance(things, (Operand, str)) or is_future(things) or not isinstance(things, Iterable)
    )


def _rebuild(build: Any, children: list[Any]) -> Any:
    return build([load(each) for each in children])
