"""Checks at each call that the values which a traced function read have not changed.

A guard is generated as Python code, a line or two for each source, which is faster than a loop
over them. It holds no container and no model, so it keeps neither alive.
"""

from __future__ import annotations

import contextlib
import keyword
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from aioflow._platform.bytecode import ATTRIBUTE, ITEM, Step
from aioflow.graphs.ir import RandomKey
from aioflow.graphs.trace.constants import compute_constants
from aioflow.graphs.trace.recorder import Recording, TraceError
from aioflow.graphs.trace.sources import (
    CELL,
    MISSING,
    PLAIN,
    SHADOWED,
    Source,
    is_container,
    items_of,
    read,
)
from aioflow.runtime import tree_flatten
from aioflow.tensor import Buffer, Tensor


class Change(NamedTuple):
    """Why a guard failed: which source changed, and the line that reads it."""

    label: str
    where: str
    may_revert: bool  # True for a flag or a number, whose earlier trace is then worth keeping


Guard = Callable[[Any], Change | None]  # called with the traced function


def record_with_guard(
    name: str, sources: Sequence[Source], record: Callable[[], Recording]
) -> tuple[Recording, Guard | None]:
    """Record a function, and guard its `sources`. The guard is None if none can change."""
    recording = record()
    captured = {buffer for buffer, slot in recording.slots.items() if slot.captured is not None}
    now = _read_all(sources)
    changed = [each for each in sources if not _is_unchanged(each, now[each])]
    if rebound := [each for each in changed if _is_tensor_in(each.value, captured)]:
        _refuse_rebinding(name, rebound)
    # The function may have stored a placeholder where there was no tensor, as `self.total += loss`
    # does to a 0, or added one to a container that it uses. That is an error only if the next call
    # reads it, which a second trace shows.
    placeholders = recording.slots.keys() - captured
    stored = {
        each: _buffers_in(now[each]) & placeholders
        for each in changed
        if each.value is MISSING
        or isinstance(each.value, PLAIN)
        or (each.is_used and each.length is not None)
    }
    varying = _varying_buffers(recording) if any(stored.values()) else set()
    # A table of constants that is filled in at first use would not survive another trace.
    state = [x for x in changed if _is_state(x, now[x]) and stored.get(x, varying) <= varying]
    if suspects := [each for each in stored if stored[each] & varying]:
        with _undone(changed, now):
            is_replayable = _traces_again(record, placeholders - varying)
            again = _read_all(sources)
            # A list that each call fills afresh carries nothing over.
            sizes = {x: len(again[x]) for x in suspects if is_container(again[x])}
        if not is_replayable:
            _refuse_rebinding(name, suspects)
        state = [x for x in state if x not in sizes or sizes[x] != len(now[x])]
    if state:
        if kept := _buffers_in([now[each] for each in changed]) & placeholders:
            compute_constants(recording, kept, varying or _varying_buffers(recording))
        change = Change(state[0].label, state[0].where, may_revert=False)
        return recording, lambda _: change  # the function changes what it reads: always retrace
    return recording, _guard(sources, now, changed, captured)


def _read_all(sources: Sequence[Source]) -> dict[Source, Any]:
    now: dict[Source, Any] = {}
    for each in sources:
        now[each] = each.value if each.parent is None else read(now[each.parent], each.step)
    return now


def _traces_again(record: Callable[[], Recording], constants: set[Buffer]) -> bool:
    """Whether the function reads no placeholder of its first trace, other than `constants`."""
    failures = {buffer: buffer.failure for buffer in constants}
    try:
        for buffer in constants:
            buffer.failure = None
        record()
    except TraceError:
        return False
    finally:
        for buffer, failure in failures.items():
            buffer.failure = failure
    return True


@contextlib.contextmanager
def _undone(changed: list[Source], now: dict[Source, Any]) -> Iterator[None]:
    """Undo what a second trace does to counts and logs, since it stands for no call."""
    lengths = {each: len(now[each]) for each in changed if is_container(now[each])}
    try:
        yield
    finally:
        for each in changed:
            if each.parent is not None:
                _put(now[each.parent], each.step, now[each])
        for each, length in lengths.items():
            _truncate(now[each], length)


def _is_state(changed: Source, now: Any) -> bool:
    """Whether the function uses what it changed, such as a step count or a history."""
    if changed.length is not None:
        return changed.accumulates and changed.is_used and is_container(now)
    owner = changed.parent
    if owner is None or not isinstance(now, PLAIN):
        return False
    return changed.is_used or (
        changed.step[0] == ITEM and (owner.is_indexed or (owner.accumulates and owner.is_used))
    )


def _guard(
    sources: Sequence[Source], now: dict[Source, Any], changed: list[Source], captured: set[Buffer]
) -> Guard | None:
    # What the function changes here is only output, such as a log, and is not guarded.
    outputs = set(changed)
    kept: dict[Source, None] = {}
    for source in sources:
        is_dict = isinstance(source.value, Mapping) and source.value is now[source]
        if (source.parent is None or source.parent in kept) and (source not in outputs or is_dict):
            kept[source] = None
            source.length = None if source in outputs else source.length
    return _GuardBuilder(list(kept), captured).build()


class _GuardBuilder:
    def __init__(self, sources: list[Source], captured: set[Buffer]) -> None:
        self._captured = captured
        self._constants: dict[str, Any] = {"MISSING": MISSING, "alike": _same_value}
        self._lines = ["def guard(v0):", " try:"]
        self._changes: dict[int, Change] = {}  # by line number in the generated code
        needed: set[Source | None] = set()
        for source in reversed(sources):
            if source in needed or not source.fixed:
                needed |= {source, source.parent}
        self._parents = {each.parent for each in needed if each is not None}
        self._names = {sources[0]: "v0"}
        self._seen: dict[int, str] = {}  # the variable that holds each object
        for source in sources[1:]:
            if source in needed:
                self._add(source)

    def build(self) -> Guard | None:
        if not self._changes:
            return None
        ending = [" except Exception as error:", "  return changes[error.__traceback__.tb_lineno]"]
        scope: dict[str, Any] = self._constants | {"changes": self._changes}
        exec(compile("\n".join([*self._lines, *ending]), "<graph guard>", "exec"), scope)
        guard: Guard = scope.pop("guard")  # or it would be in a cycle with its globals
        return guard

    def _add(self, source: Source) -> None:
        if source.parent is None:
            self._names[source] = self._constant(source.value)
            return
        name = self._names[source] = f"v{len(self._names)}"
        number = len(self._lines) + 1
        self._lines.append(f"  {name} = {self._expression(source, source.parent)}")
        if not source.fixed:
            self._lines.append(f"  if {self._differs(source, name)}: return changes[{number}]")
        may_revert = source.value is MISSING or isinstance(source.value, PLAIN)
        change = Change(source.label, source.where, may_revert)
        self._changes |= {number: change, number + 1: change}

    def _expression(self, source: Source, parent: Source) -> str:
        owner, (kind, key) = self._names[parent], source.step
        if kind == CELL and source.value is not MISSING:
            return f"{owner}.__closure__[{key}].cell_contents"
        if kind == SHADOWED:
            return f"{key!r} in {owner}.__dict__"
        if kind == ATTRIBUTE and source.value is MISSING:
            return f"getattr({owner}, {key!r}, MISSING)"
        if kind == ATTRIBUTE and key.isascii() and key.isidentifier():
            return f"getattr({owner}, {key!r})" if keyword.iskeyword(key) else f"{owner}.{key}"
        # Indexing a `defaultdict` would add to it.
        simple = type(parent.value) is dict or not isinstance(parent.value, dict)
        if kind == ITEM and simple and source.value is not MISSING:
            return f"{owner}[{self._constant(key)}]"
        return f"{self._constant(read)}({owner}, {self._constant(source.step)})"

    def _differs(self, source: Source, name: str) -> str:
        value = source.value
        if source.step[0] == SHADOWED:
            return f"{name} is not {value}"
        if value is MISSING or _is_tensor_in(value, self._captured):
            return f"{name} is not {self._constant(value)}"
        if isinstance(value, (*PLAIN, set, frozenset)):
            old = self._constant(set(value) if type(value) is set else value)
            return f"{name} is not {old} and not alike({name}, {old})"
        other_type = f"type({name}) is not {self._constant(type(value))}"
        if type(value) is Tensor:  # no op reads it, so at most its shape or dtype mattered
            return f"{self._constant(_metadata)}({name}) != {self._constant(_metadata(value))}"
        if (first := self._seen.setdefault(id(value), name)) != name:
            return f"{name} is not {first}"
        if is_container(value):
            return other_type + (
                "" if source.length is None else f" or len({name}) != {source.length}"
            )
        try:
            return f"{name} is not {self._constant(weakref.ref(value))}() or {name} is None"
        except TypeError:
            return (
                other_type if source in self._parents else f"{name} is not {self._constant(value)}"
            )

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _same_value(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return repr(one) == repr(other) if isinstance(one, (float, complex)) else bool(one == other)


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    spec = tensor._spec
    return spec.shape, spec.dtype, spec.device


def _is_unchanged(source: Source, now: Any) -> bool:
    if source.fixed:
        return True
    if source.length is not None:
        return type(now) is type(source.value) and len(now) == source.length
    return now is source.value or (isinstance(now, PLAIN) and _same_value(now, source.value))


def _is_tensor_in(value: Any, buffers: set[Buffer]) -> bool:
    return type(value) is Tensor and value._buffer in buffers


def _buffers_in(value: Any) -> set[Buffer]:
    leaves: list[Tensor] = []
    with contextlib.suppress(RecursionError):  # a container that holds itself
        tree_flatten(value, leaves, (Tensor,))
    return {each._buffer for each in leaves}


def _varying_buffers(recording: Recording) -> set[Buffer]:
    """The placeholders that depend on an argument or a random draw, or are updated."""
    slots = set(recording.arguments)
    for node in recording.build_nodes():
        random_keys = RandomKey in map(type, node.operands)
        if random_keys or not node.num_results or any(each.slot in slots for each in node.refs):
            slots.update(each.slot for each in node.targets)
    return {buffer for buffer, slot in recording.slots.items() if slot in slots}


def _refuse_rebinding(name: str, sources: Sequence[Source]) -> NoReturn:
    _restore(sources)
    label = sources[0].label
    if sources[0].length is not None:
        raise TraceError(
            f"graph {name!r} reads {label} at {sources[0].where} and adds a tensor to it, which a "
            "replay would not do. Make the tensor outside, with room for all that it will hold, "
            "and update it in place: `tensor[...] = value`"
        ) from None
    raise TraceError(
        f"graph {name!r} reads {label} at {sources[0].where} and then replaces it, which a replay "
        f"would not do. Make it a tensor outside, and update it in place: `{label}[...] = value`"
    ) from None


def _restore(sources: Sequence[Source]) -> None:
    """Undo the function's assignments, which would leave placeholders in the user's model."""
    for source in sources:
        if source.length is not None:
            _truncate(source.value, source.length)
        while (parent := source.parent) is not None:
            _put(parent.value, source.step, source.value)
            source = parent


def _put(owner: Any, step: Step, value: Any) -> None:
    kind, key = step
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if read(owner, step) is value:
            pass
        elif kind == CELL:
            owner.__closure__[key].cell_contents = value
        elif kind == ATTRIBUTE:
            delattr(owner, key) if value is MISSING else setattr(owner, key, value)
        elif kind == ITEM and value is MISSING:
            del owner[key]
        elif kind == ITEM:
            owner[key] = value


def _truncate(container: Any, length: int) -> None:
    with contextlib.suppress(LookupError, TypeError):
        for key in reversed(list(items_of(container))[length:]):
            del container[key]
