"""Tells at each call whether what a graph's function read when it was traced is still there.

The test is generated as Python source, a line or two for each place, which spares each call a
loop over them. It holds no container and no model, so it keeps neither alive.
"""

from __future__ import annotations

import contextlib
import keyword
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from aioflow._platform.bytecode import ATTRIBUTE, ITEM
from aioflow.graphs.ir import Drawn
from aioflow.graphs.trace.recorder import Recording, TraceError
from aioflow.graphs.trace.sources import CELL, CONTAINERS, MISSING, PLAIN, Place, read
from aioflow.tensor import Buffer, Tensor


class Change(NamedTuple):
    label: str
    where: str
    may_revert: bool  # as a flag may, but not a tensor that was replaced


Guard = Callable[[Any], Change | None]  # gets the function


def trace(
    name: str, places: Sequence[Place], record: Callable[[], Recording]
) -> tuple[Recording, Guard | None]:
    """Record a function, and guard its `places`. There is no guard if there is nothing to test."""
    recording = record()
    captured = {buffer for buffer, slot in recording.slots.items() if slot.captured is not None}
    now: dict[Place, Any] = {}
    for place in places:
        now[place] = place.value if place.parent is None else read(now[place.parent], place.step)
    changed = [each for each in places if not _is_unchanged(each, now[each])]
    if rebound := [each for each in changed if _is_among(each.value, captured)]:
        _refuse(name, rebound)
    # As in `self.total += loss`, from 0. A second trace shows whether the next call would read it.
    blank = [each for each in changed if each.value is MISSING or isinstance(each.value, PLAIN)]
    varying = _varying(recording) if blank else set()
    if started := [each for each in blank if _is_among(now[each], varying)]:
        try:
            record()
        except TraceError:
            _refuse(name, started)
    return recording, _guard(places, now, changed, captured)


def _guard(
    places: Sequence[Place], now: dict[Place, Any], changed: list[Place], captured: set[Buffer]
) -> Guard | None:
    for place in changed:
        if place.matters and isinstance(now[place], PLAIN):  # it counts its steps, say
            change = Change(place.label, place.where, may_revert=False)
            return lambda _: change
    # The rest of what the function changes is its output, such as a log or a count of its traces.
    outputs = set(changed)
    kept: dict[Place, None] = {}
    for place in places:
        is_dict = isinstance(place.value, dict) and place.value is now[place]
        if (place.parent is None or place.parent in kept) and (place not in outputs or is_dict):
            kept[place] = None
            place.length = None if place in outputs else place.length
    return _Source(list(kept), captured).compiled()


class _Source:
    def __init__(self, places: list[Place], captured: set[Buffer]) -> None:
        self._captured = captured
        self._constants: dict[str, Any] = {"MISSING": MISSING, "alike": _alike}
        self._lines = ["def guard(v0):", " try:"]
        self._changes: dict[int, Change] = {}  # by line
        needed: set[Place | None] = set()
        for place in reversed(places):
            if place in needed or not place.fixed:
                needed |= {place, place.parent}
        self._parents = {each.parent for each in needed if each is not None}
        self._names = {places[0]: "v0"}
        self._seen: dict[int, str] = {}  # the variable that holds each object
        for place in places[1:]:
            if place in needed:
                self._add(place)

    def compiled(self) -> Guard | None:
        if not self._changes:
            return None
        ending = [" except Exception as error:", "  return changes[error.__traceback__.tb_lineno]"]
        scope: dict[str, Any] = self._constants | {"changes": self._changes}
        exec(compile("\n".join([*self._lines, *ending]), "<graph guard>", "exec"), scope)
        guard: Guard = scope.pop("guard")  # or the two would be a cycle
        return guard

    def _add(self, place: Place) -> None:
        if place.parent is None:
            self._names[place] = self._constant(place.value)
            return
        name = self._names[place] = f"v{len(self._names)}"
        number = len(self._lines) + 1
        self._lines.append(f"  {name} = {self._expression(place, place.parent)}")
        if not place.fixed:
            self._lines.append(f"  if {self._differs(place, name)}: return changes[{number}]")
        may_revert = place.value is MISSING or isinstance(place.value, PLAIN)
        change = Change(place.label, place.where, may_revert)
        self._changes |= {number: change, number + 1: change}

    def _expression(self, place: Place, parent: Place) -> str:
        owner, (kind, key) = self._names[parent], place.step
        if kind == CELL and place.value is not MISSING:
            return f"{owner}.__closure__[{key}].cell_contents"
        if kind == ATTRIBUTE and place.value is MISSING:
            return f"getattr({owner}, {key!r}, MISSING)"
        if kind == ATTRIBUTE and key.isascii() and key.isidentifier():
            return f"getattr({owner}, {key!r})" if keyword.iskeyword(key) else f"{owner}.{key}"
        # Indexing a `defaultdict` would add to it.
        simple = type(parent.value) is dict or not isinstance(parent.value, dict)
        if kind == ITEM and simple and place.value is not MISSING:
            return f"{owner}[{self._constant(key)}]"
        return f"{self._constant(read)}({owner}, {self._constant(place.step)})"

    def _differs(self, place: Place, name: str) -> str:
        value = place.value
        if value is MISSING or _is_among(value, self._captured):
            return f"{name} is not {self._constant(value)}"
        if isinstance(value, (*PLAIN, set, frozenset)):
            old = self._constant(set(value) if type(value) is set else value)
            return f"{name} is not {old} and not alike({name}, {old})"
        other_type = f"type({name}) is not {self._constant(type(value))}"
        if type(value) is Tensor:  # no op reads it, so at most its shape or dtype mattered
            return f"{self._constant(_form)}({name}) != {self._constant(_form(value))}"
        if (first := self._seen.setdefault(id(value), name)) != name:
            return f"{name} is not {first}"
        if isinstance(value, CONTAINERS):
            return other_type + (
                "" if place.length is None else f" or len({name}) != {place.length}"
            )
        try:
            return f"{name} is not {self._constant(weakref.ref(value))}() or {name} is None"
        except TypeError:
            return (
                other_type if place in self._parents else f"{name} is not {self._constant(value)}"
            )

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _alike(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return repr(one) == repr(other) if isinstance(one, (float, complex)) else bool(one == other)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    spec = tensor._spec
    return spec.shape, spec.dtype, spec.device


def _is_unchanged(place: Place, now: Any) -> bool:
    if place.length is not None:
        return type(now) is type(place.value) and len(now) == place.length
    return now is place.value or (isinstance(now, PLAIN) and _alike(now, place.value))


def _is_among(value: Any, buffers: set[Buffer]) -> bool:
    return type(value) is Tensor and value._buffer in buffers


def _varying(recording: Recording) -> set[Buffer]:
    """The stand-ins that depend on an argument or a random draw, or are updated."""
    slots = set(recording.arguments)
    for node in recording.nodes:
        drawn = Drawn in map(type, node.operands)
        if drawn or not node.made or any(each.slot in slots for each in node.refs):
            slots.update(each.slot for each in node.targets)
    return {buffer for buffer, slot in recording.slots.items() if slot in slots}


def _refuse(name: str, places: Sequence[Place]) -> NoReturn:
    _put_back(places)
    label = places[0].label
    raise TraceError(
        f"graph {name!r} reads {label} at {places[0].where} and then replaces it, which a replay "
        f"would not do. Make it a tensor outside, and update it in place: `{label}[...] = value`"
    ) from None


def _put_back(places: Sequence[Place]) -> None:
    """Or a refused trace would leave stand-ins, which have no values, in a model."""
    for place in places:
        while (parent := place.parent) is not None:
            owner, (kind, key) = parent.value, place.step
            with contextlib.suppress(AttributeError, LookupError, TypeError):
                if read(owner, place.step) is place.value:
                    pass
                elif kind == CELL:
                    owner.__closure__[key].cell_contents = place.value
                elif kind == ATTRIBUTE:
                    setattr(owner, key, place.value)
                else:
                    owner[key] = place.value
            place = parent
