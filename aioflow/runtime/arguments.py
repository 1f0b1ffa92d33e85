"""Finds the tensors and instructions in a call's arguments, and swaps in their values to run it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from aioflow.runtime.instruction import Instruction
from aioflow.runtime.resource import HEAVY_BYTES, Record, Resource, Weight

PLAIN = frozenset({int, float, bool, complex, str, type(None)})

# One record for each large host object in the queue, however many instructions carry it.
_cargo: weakref.WeakValueDictionary[int, Resource] = weakref.WeakValueDictionary()


class Operand:
    """What the runtime knows of a tensor."""

    __slots__ = ()

    def _record(self, *, write: bool = False) -> Record:
        raise NotImplementedError

    def _loader(self, *, writable: bool) -> Callable[[], Any]:
        """A function that gives its array when the instruction runs. It must not hold `self`."""
        raise NotImplementedError

    @property
    def device(self) -> Any:
        raise NotImplementedError


class Late:
    """An argument whose value exists only when the instruction runs."""

    __slots__ = ("load",)

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load


class Binding:
    """What one call touches."""

    __slots__ = ("_path", "inputs", "operands", "reads", "writes")

    def __init__(self) -> None:
        self.reads: list[Record] = []
        self.writes: list[Record] = []
        self.inputs: list[Instruction[Any]] = []
        self.operands: list[Operand] = []
        self._path: list[int] = []

    def declare(self, things: Any, *, write: bool) -> None:
        """Add what the user listed in `reads` or `writes`. Writes come before `scan`."""
        single = isinstance(things, (Record, Operand, Instruction, str))
        for thing in (things,) if single or not isinstance(things, Iterable) else things:
            if isinstance(thing, Record):
                (self.writes if write else self.reads).append(thing)
            elif isinstance(thing, Operand):
                # Nothing says that a function replaces all of a tensor, so it also reads it.
                record = thing._record(write=write)
                self.reads.append(record)
                self.operands.append(thing)
                if write:
                    self.writes.append(record)
            elif isinstance(thing, Instruction) and not write:
                self.inputs.append(thing)
            else:
                raise TypeError(
                    f"submit: {'writes' if write else 'reads'} takes tensors and resources, not "
                    f"{type(thing).__name__}; let an af.Resource stand for it"
                )

    def scan(self, value: Any) -> Any:
        """`value` itself, or a `Late` if there are tensors or instructions in it."""
        if type(value) in PLAIN:
            return value
        if isinstance(value, Instruction):
            self.inputs.append(value)
            return Late(partial(getattr, value, "_value"))
        if isinstance(value, Operand):
            record = value._record()
            self.reads.append(record)
            self.operands.append(value)
            return Late(value._loader(writable=record in self.writes))
        if isinstance(value, (list, tuple, dict, partial)):
            return self._scan_container(value)
        self._weigh(value)
        return value

    def _scan_container(self, container: Any) -> Any:
        """One with nothing to load is passed on as it is, so the function can fill it."""
        if isinstance(container, partial):
            items = [container.func, container.args, container.keywords]
        else:
            items = list(container.values() if isinstance(container, dict) else container)
        if PLAIN.issuperset(map(type, items)) or id(container) in self._path:
            return container
        self._path.append(id(container))
        scanned = [self.scan(item) for item in items]
        self._path.pop()
        if Late not in map(type, scanned):
            return container
        rebuild = _rebuilder(container)
        return Late(lambda: rebuild(load(scanned)))

    def _weigh(self, value: Any) -> None:
        if isinstance(value, (bytes, bytearray)):
            nbytes = len(value)
        else:  # asked of the type first, so that no proxy's __getattr__ runs
            nbytes = getattr(value, "nbytes", 0) if hasattr(type(value), "nbytes") else 0
        if isinstance(nbytes, int) and nbytes >= HEAVY_BYTES:
            cargo = _cargo.get(id(value))
            if cargo is None:
                cargo = _cargo[id(value)] = Resource("argument")
                cargo.weight = Weight(nbytes, orphaned=True)
            self.reads.append(cargo)


def load(arguments: Sequence[Any]) -> list[Any]:
    return [each.load() if type(each) is Late else each for each in arguments]


def call_loaded(*arguments: Any) -> Any:
    """Call the first argument with the rest, all loaded."""
    function, *rest = load(arguments)
    return function(*rest)


def call_with_result(function: Callable[..., Any], *arguments: Any) -> Any:
    """`call_loaded` for arguments that are instructions or plain values."""
    return function(*[each._value if type(each) is Instruction else each for each in arguments])


def _rebuilder(container: Any) -> Callable[[list[Any]], Any]:
    """A function that makes the same kind of container from other items."""
    if isinstance(container, partial):
        return lambda parts: partial(parts[0], *parts[1], **parts[2])
    if not isinstance(container, dict):
        kind: Callable[[list[Any]], Any] = getattr(type(container), "_make", type(container))
        return kind
    keys, rebuilt = list(container), copy.copy(container)
    rebuilt.clear()

    def refill(values: list[Any]) -> Any:
        for key, value in zip(keys, values, strict=True):
            rebuilt[key] = value
        return rebuilt

    return refill
