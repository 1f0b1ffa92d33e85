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
Step = tuple[str, Any]

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_HAS_METHOD_FLAG = sys.version_info >= (3, 12)  # in the argument, where 3.11 has another opcode
_METHOD_LOAD = dis.opmap["LOAD_ATTR" if _HAS_METHOD_FLAG else "LOAD_METHOD"]
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("CALL", "PRECALL")
_IGNORED = ("COPY", "EXTENDED_ARG", "NOP", "PUSH_NULL", "SWAP")
_REFLECTING = ("asdict", "astuple", "getattr", "hasattr", "vars")


class Path(NamedTuple):
    variable: str | None  # None if it starts from something computed
    is_global: bool
    steps: tuple[Step, ...]
    where: str  # `file:line`
    stored_into: bool  # as `self` is in `self.x = 1`
    updated: bool  # its line also assigns to it, as in `self.calls += 1`


class Reads(NamedTuple):
    paths: list[Path]
    assigned: frozenset[str]  # local variables


class _Operation(NamedTuple):
    name: str
    argument: Any
    line: int | None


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
    for each in dis.get_instructions(code):
        name, line = each.opname, each.positions.lineno if each.positions else None
        if "_FAST" in name and isinstance(each.argval, tuple):  # two in one, from Python 3.13
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, each.argval, strict=True):
                yield _Operation(f"{verb}_FAST", variable, line)
        elif name in ("LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"):
            yield _Operation("LOAD_FAST", each.argval, line)
        elif name == "BINARY_OP" and each.argrepr == "[]":
            yield _Operation("BINARY_SUBSCR", None, line)
        elif name not in _IGNORED:
            yield _Operation(name, each.argval, line)


def _paths(file: str, operations: list[_Operation]) -> Iterator[Path]:
    stores = {(x.argument, x.line) for x in operations if x.name.startswith("STORE_")}
    names = [x.name for x in operations] + [""] * 3
    at = 0
    while at < len(operations):
        first, before = operations[at], operations[at - 1]
        if first.name not in ("LOAD_FAST", *_GLOBAL_LOADS, *_ATTRIBUTE_LOADS):
            at += 1
            continue
        variable = None if first.name in _ATTRIBUTE_LOADS else first.argument
        at += variable is not None
        steps: list[Step] = []
        last = variable
        while True:
            if names[at] in _ATTRIBUTE_LOADS:
                steps.append((ATTRIBUTE, last := operations[at].argument))
                at += 1
            elif names[at] in _CONSTANTS and names[at + 1] == "BINARY_SUBSCR":
                steps.append((ITEM, operations[at].argument))
                at, last = at + 2, None  # which is also the argument of a store to an item
            else:
                break
        if before.name in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) and before.argument in _REFLECTING:
            literal = names[at] == "LOAD_CONST" and type(operations[at].argument) is str
            named = literal and (names[at + 1] in _CALLS or names[at + 2] in _CALLS)
            steps.append((ATTRIBUTE, operations[at].argument) if named else (ANY_ATTRIBUTE, None))
        elif names[at] in _CONSTANTS and names[at + 1] == "STORE_SUBSCR":
            continue
        yield Path(
            variable,
            first.name in _GLOBAL_LOADS,
            tuple(steps),
            f"{file}:{first.line}",
            stored_into=names[at] == "STORE_ATTR",
            updated=(last, first.line) in stores,
        )
