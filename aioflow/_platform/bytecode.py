"""Finds in a function's bytecode the paths that it reads, such as `self.params["w"]`.

What it does not recognise ends a path early, which only makes the answer less precise.
"""

import dis
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

ATTRIBUTE, ITEM, ANY_ATTRIBUTE = "attribute", "item", "any attribute"
ANY_ITEM = "any item"  # its key is in a variable, whose name the step gives
Step = tuple[str, Any]

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_HAS_METHOD_FLAG = sys.version_info >= (3, 12)  # in the argument, where 3.11 has another opcode
_METHOD_LOAD = dis.opmap["LOAD_ATTR" if _HAS_METHOD_FLAG else "LOAD_METHOD"]
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("CALL", "PRECALL")
_KEYS = dict.fromkeys(_CONSTANTS, ITEM) | {"LOAD_FAST": ANY_ITEM}
_SHUFFLES = ("COPY", "SWAP")
_IGNORED = (*_SHUFFLES, "EXTENDED_ARG", "NOP", "PUSH_NULL")
_ARITHMETIC = ("BINARY_", "CALL", "LOAD_", "PRECALL", "TO_BOOL", "UNARY_")
_PURE = ("abs", "float", "int", "len", "max", "min", "round")
_HARMLESS_METHODS = ("get", "monotonic", "perf_counter", "time")
_REFLECTING = ("asdict", "astuple", "getattr", "hasattr", "vars")


class Path(NamedTuple):
    variable: str | None  # None if it starts from something computed
    is_global: bool
    steps: tuple[Step, ...]
    where: str  # `file:line`
    stored_into: str | None  # ATTRIBUTE for `self` in `self.x = 1`, ITEM for `d` in `d["x"] = 1`
    updated: bool  # read only to compute its own next value, as in `self.calls += 1`


class Reads(NamedTuple):
    paths: list[Path]
    assigned: frozenset[str]  # local variables


class _Operation(NamedTuple):
    name: str
    argument: Any
    position: dis.Positions
    shuffled: bool  # it follows a COPY or SWAP, so a value may have more than one use


_known: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def reads_of(code: CodeType) -> Reads:
    """Those of its comprehensions, lambdas and inner functions too."""
    if (known := _known.get(code)) is not None:
        return known
    operations = list(_operations(code))
    paths = list(_paths(code.co_filename, operations))
    assigned = {x.argument for x in operations if x.name in ("STORE_FAST", "STORE_DEREF")}
    assigned -= set(code.co_freevars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            paths += reads_of(inner).paths
            assigned |= {*reads_of(inner).assigned, *inner.co_varnames}
    return _known.setdefault(code, Reads(paths, frozenset(assigned)))


def is_loading_method(frame: FrameType | None) -> bool:
    """Whether the attribute that `frame` is reading is about to be called."""
    if frame is None:
        return False
    code, at = frame.f_code.co_code, frame.f_lasti
    return code[at] == _METHOD_LOAD and (not _HAS_METHOD_FLAG or code[at + 1] & 1 == 1)


def _operations(code: CodeType) -> Iterator[_Operation]:
    shuffled = False
    for each in dis.get_instructions(code):
        name, rest = each.opname, (each.positions or dis.Positions(), shuffled)
        shuffled = name in _SHUFFLES or (shuffled and name in _IGNORED)
        if "_FAST" in name and isinstance(each.argval, tuple):  # two in one, from Python 3.13
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, each.argval, strict=True):
                yield _Operation(f"{verb}_FAST", variable, *rest)
        elif name in ("LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"):
            yield _Operation("LOAD_FAST", each.argval, *rest)
        elif name == "BINARY_OP" and each.argrepr == "[]":
            yield _Operation("BINARY_SUBSCR", None, *rest)
        elif name not in _IGNORED:
            yield _Operation(name, each.argval, *rest)


def _paths(file: str, operations: list[_Operation]) -> Iterator[Path]:
    names = [x.name for x in operations] + [""] * 3
    chains = list(_chains(operations, names))
    stores = {at: x for at, x in enumerate(operations) if x.name.startswith("STORE_")}
    # Only in `target += value` do a load and a store come from the same columns.
    augmented = {(x.argument, x.position) for x in stores.values() if x.position.end_col_offset}
    targets: dict[int, tuple[Any, ...]] = {
        at: (x.argument,) for at, x in stores.items() if x.name != "STORE_ATTR"
    }
    for _, end, variable, steps in chains:
        if names[end] == "STORE_ATTR":
            targets[end] = variable, *steps, (ATTRIBUTE, operations[end].argument)
        elif names[end] in _KEYS and names[end + 1] == "STORE_SUBSCR":
            targets[end + 1] = variable, *steps, (_KEYS[names[end]], operations[end].argument)

    for start, end, variable, steps in chains:
        first, before, last = operations[start], operations[start - 1], operations[end - 1]
        stored_into = ATTRIBUTE if names[end] == "STORE_ATTR" else None
        ways = [steps]
        if before.name in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) and before.argument in _REFLECTING:
            literal = names[end] == "LOAD_CONST" and type(operations[end].argument) is str
            named = literal and (names[end + 1] in _CALLS or names[end + 2] in _CALLS)
            steps.append((ATTRIBUTE, operations[end].argument) if named else (ANY_ATTRIBUTE, None))
        elif names[end] in _KEYS and names[end + 1] == "STORE_SUBSCR":
            stored_into = ITEM
        elif names[end] in _KEYS and steps[-1:] == [(ATTRIBUTE, "get")]:
            ways.append([*steps[:-1], (_KEYS[names[end]], operations[end].argument)])
        target = targets.get(_end_of_arithmetic(operations, start))
        updated = (last.argument, last.position) in augmented or target == (variable, *ways[-1])
        is_global, where = first.name in _GLOBAL_LOADS, f"{file}:{first.position.lineno}"
        for way in ways:
            yield Path(variable, is_global, tuple(way), where, stored_into, updated)


def _chains(
    operations: list[_Operation], names: list[str]
) -> Iterator[tuple[int, int, str | None, list[Step]]]:
    """Each run of loads such as `a.b["c"]`: its start and end, its variable and its steps."""
    at = 0
    while at < len(operations):
        start, first = at, operations[at]
        if first.name not in ("LOAD_FAST", *_GLOBAL_LOADS, *_ATTRIBUTE_LOADS):
            at += 1
            continue
        variable = None if first.name in _ATTRIBUTE_LOADS else first.argument
        at += variable is not None
        steps: list[Step] = []
        while True:
            if names[at] in _ATTRIBUTE_LOADS:
                steps.append((ATTRIBUTE, operations[at].argument))
                at += 1
            elif names[at] in _KEYS and names[at + 1] == "BINARY_SUBSCR":
                steps.append((_KEYS[names[at]], operations[at].argument))
                if names[at] == "LOAD_FAST":
                    yield at, at + 1, operations[at].argument, []
                at += 2
            else:
                break
        yield start, at, variable, steps


def _end_of_arithmetic(operations: list[_Operation], start: int) -> int:
    """The operation that takes what is computed from the load at `start`. -1 if others may too."""
    pure_calls = 0  # that have begun
    for at in range(max(start - 1, 0), len(operations)):
        each = operations[at]
        pure_calls += each.name in _GLOBAL_LOADS and each.argument in _PURE
        pure_calls += each.name in _ATTRIBUTE_LOADS and each.argument in _HARMLESS_METHODS
        if at > start:
            pure_calls -= each.name.startswith("CALL")
            if each.shuffled or pure_calls < 0:
                break
            if not each.name.startswith(_ARITHMETIC):
                return at
    return -1
