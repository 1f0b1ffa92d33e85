"""Finds the sources, other than its arguments, from which a function may read a value.

A source is a global, a closure's variable, or an attribute or item of another source. The search
follows the access paths in the function's bytecode, such as `self.params["w"]`, and goes on into
the user's functions and methods that it meets.

An object at the end of a path "escapes": it may end up in any local variable. So every path that
starts at a local variable is tried on it, and all its items count as read.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property, partial, partialmethod, singledispatchmethod
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from aioflow._platform.bytecode import (
    ANY_ATTRIBUTE,
    ANY_ITEM,
    ATTRIBUTE,
    ITEM,
    Path,
    Step,
    reads_of,
)
from aioflow.tensor import Tensor, run_custom_op

MISSING: Any = object()
CELL = "cell"
SHADOWED = "shadowed"  # whether an instance has an attribute that hides a method
PLAIN = (bool, int, float, complex, str, bytes, type(None), range, Enum, np.generic, np.dtype)

_MOST_ITEMS = 256  # a longer container is data: only its length and its tensors count
_LOOKUPS = [each.__getitem__ for each in (ChainMap, MappingProxyType, UserDict, UserList)]
_DESCRIPTORS = (classmethod, property, cached_property, partialmethod)
_APPENDING = ("append", "appendleft", "extend", "extendleft", "insert")
# Their code is not followed. pytest rewrites every `assert` in a test to call into `_pytest`.
_LIBRARIES = {"_pytest", "aioflow", "cupy", "numpy", "scipy", "torch", *sys.stdlib_module_names}
_OPERATORS = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_PROTOCOLS = (
    "abs array bool call contains enter float ge getattr getitem gt index int invert iter le len "
    "lt neg pos reversed setitem"
)
_IMPLICIT_METHODS = [
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
]


@dataclasses.dataclass(slots=True, eq=False)
class Source:
    parent: Source | None  # None for a root: the function, its globals, an argument, a method
    step: Step  # how to read it from its parent
    value: Any
    label: str  # for messages, such as `self.params["w"]`
    where: str  # the line that reads it
    fixed: bool  # it cannot change unless its parent does
    length: int | None  # of a container
    is_used: bool = False  # False if it is read only to be updated, as in `self.calls += 1`
    # Of a container:
    is_indexed: bool = False  # items are used whose keys are not known, as in `x / counts[name]`
    accumulates: bool = False  # as in `log.append(x)` and `counts[name] += 1`


def is_container(value: Any) -> bool:
    """Whether its items can be read without running the user's code."""
    builtin = isinstance(value, (dict, list, tuple, deque))
    return builtin or getattr(type(value), "__getitem__", None) in _LOOKUPS


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(dict.items(container))
    return dict(container if isinstance(container, Mapping) else enumerate(container))


def read(owner: Any, step: Step) -> Any:
    """The value that `step` leads to from `owner`, or `MISSING`."""
    kind, key = step
    try:
        if kind == CELL:
            return owner.__closure__[key].cell_contents
        if kind == ATTRIBUTE:
            return getattr(owner, key)
        if kind == SHADOWED:
            return key in owner.__dict__
        return dict.get(owner, key, MISSING) if isinstance(owner, dict) else owner[key]
    except (AttributeError, LookupError, TypeError, ValueError):
        return MISSING


def find_sources(function: Callable[..., Any], arguments: Iterable[Any]) -> list[Source]:
    """The first is the function itself, and each comes after its parent."""
    search = _Search()
    search.escape(search.root(function, "the function"))
    for each in arguments:
        if not isinstance(each, PLAIN):
            search.escape(search.root(each, f"<{type(each).__name__}>"))
    while search.pending:
        search.pending.popleft()()
    return [each for each in search.sources.values() if search.matters(each)]


class _Search:
    def __init__(self) -> None:
        self.sources: dict[tuple[int, Step | None], Source] = {}
        self.pending: deque[Callable[[], None]] = deque()
        self._escaped: dict[int, Source] = {}
        self._local_paths: dict[tuple[tuple[Step, ...], bool, str | None], Path] = {}
        self._scanned: set[tuple[int, int]] = set()
        self._first: dict[int, Source] = {}  # the first source of each object, which ends cycles

    def root(self, value: Any, label: str) -> Source:
        source = Source(None, ("", None), value, label, "", True, None)
        return self.sources.setdefault((id(value), None), source)

    def matters(self, source: Source) -> bool:
        """False for a container that is only stored into."""
        key = id(source.value)
        return source.length is None or key in self._escaped or key in self._first

    def escape(self, source: Source) -> None:
        value = source.value
        if _is_opaque(value) or id(value) in self._escaped:
            return
        self._escaped[id(value)] = source
        self.pending.append(partial(self._expand, source))
        if not isinstance(value, (FunctionType, MethodType)):
            for path in self._local_paths.values():
                self.pending.append(partial(self._follow, source, path, False))

    def _expand(self, source: Source) -> None:
        """Follow whatever calling an escaped object, or looping over it, may read."""
        value = source.value
        if isinstance(value, FunctionType):
            self._scan_function(source, None)
            if _is_library_wrapper(value):
                self.escape(self._fixed_attribute(source, "__wrapped__"))
                for each in _overloads(value):
                    self._method(each, None)
        elif isinstance(value, MethodType):
            self._method(value.__func__, self._fixed_attribute(source, "__self__"))
        elif isinstance(value, partial):
            for name in ("func", "args", "keywords"):
                self.escape(self._fixed_attribute(source, name))
        elif _is_graph(value):
            self.escape(self._fixed_attribute(source, "__wrapped__"))
        elif isinstance(value, type):
            for each in _definitions(value, "__init__"):
                self._method(each, None)
        elif not _is_library(type(value).__module__):
            for name in _IMPLICIT_METHODS:
                for each in _definitions(type(value), name):
                    self._method(each, source)
                    self._watch_definition(type(value), name, source.where)
        if is_container(value):
            for key in _keys_to_follow(value):
                self.escape(self._child(source, (ITEM, key), source.where))
        elif isinstance(value, (ChainMap, UserDict, UserList)):  # with a `__getitem__` of its own
            name = "maps" if isinstance(value, ChainMap) else "data"
            self.escape(self._child(source, (ATTRIBUTE, name), source.where))

    def _method(self, method: Any, owner: Source | None) -> None:
        """Follow a method, property or the like of a class. `owner` is its `self`, if known."""
        if isinstance(method, staticmethod):
            self._method(method.__func__, None)
        elif isinstance(method, singledispatchmethod):
            self._method(method.dispatcher, owner)
        elif isinstance(method, _DESCRIPTORS) or _is_graph(method):
            names = ("__func__", "fget", "func", "__wrapped__")
            self._method(next(getattr(method, x) for x in names if hasattr(method, x)), owner)
        elif _is_library_wrapper(method):
            for each in (method.__wrapped__, *_overloads(method)):
                self._method(each, owner)
        elif isinstance(method, FunctionType) and not _is_library(_home(method)):
            self._scan_function(self.root(method, method.__name__), owner)
        elif owner is not None:
            self.escape(owner)

    def _watch_definition(self, kind: type, name: str, where: str) -> None:
        """Notice when a method is replaced on its class."""
        step = ATTRIBUTE, name
        first = _definitions(kind, name)[0]
        if isinstance(first, (FunctionType, staticmethod, property)) or _is_graph(first):
            self._child(self.root(kind, kind.__name__), step, where)
        elif isinstance(first, classmethod):  # bound anew at each read
            bound = self._child(self.root(kind, kind.__name__), step, where)
            bound.fixed = True
            self._child(bound, (ATTRIBUTE, "__func__"), where, bound.label)

    def _scan_function(self, source: Source, owner: Source | None) -> None:
        function = source.value
        key = id(function), id(owner and owner.value)
        if key in self._scanned or _is_library(_home(function)):
            return
        self._scanned.add(key)
        code = function.__code__
        paths, assigned = reads_of(code)
        own = code.co_varnames[0] if owner is not None and code.co_argcount else None
        if owner is not None and (own is None or "super" in code.co_names):
            self.escape(owner)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            if not all(map(_is_opaque, defaults.values() if type(defaults) is dict else defaults)):
                self.escape(self._fixed_attribute(source, name))
        for path in paths:
            start, variable = None, path.variable
            if path.is_global:
                if variable in function.__globals__:
                    module = self.root(function.__globals__, "")
                    start = self._child(module, (ITEM, variable), path.where, variable)
            elif variable in code.co_freevars:
                step = CELL, code.co_freevars.index(variable)
                start = self._child(source, step, path.where, variable)
            elif variable is not None and variable == own:
                start = owner
            if start is not None:
                self.pending.append(partial(self._follow, start, path, True))
            if not path.is_global and (start is None or variable in assigned):
                self._add_local_path(path, path.steps)

    def _add_local_path(self, path: Path, steps: tuple[Step, ...]) -> None:
        while steps and steps[0][0] in (ITEM, ANY_ITEM):  # an escaped object's items escape anyway
            if steps[0][0] == ITEM and type(steps[0][1]) is str and len(steps) == 1:
                break  # but this tells which of them is used
            steps = steps[1:]
        key = steps, path.updated, path.stored_into
        if steps and key not in self._local_paths:
            path = self._local_paths[key] = path._replace(steps=steps)
            for source in self._escaped.values():
                if not isinstance(source.value, (FunctionType, MethodType)):
                    self.pending.append(partial(self._follow, source, path, False))

    def _follow(self, source: Source, path: Path, surely_applies: bool) -> None:
        """Add the sources along `path`. Unless it `surely_applies`, it is only a guess."""
        for at, step in enumerate(path.steps):
            if _is_opaque(source.value):
                break
            following, is_named = None, surely_applies or at > 0
            if step in ((ANY_ATTRIBUTE, None), (ATTRIBUTE, "__dict__")):
                own = dict(_own_attributes(source.value))
                for name in _attribute_names(source.value):
                    # A computed name is no reason to take a log for state.
                    updated = path.updated or isinstance(own.get(name), (list, deque))
                    guess = path._replace(steps=((ATTRIBUTE, name),), updated=updated)
                    self._follow(source, guess, False)
            elif step[0] == ATTRIBUTE:
                following = self._attribute(source, step[1], path.where, surely_applies)
                if following is None and is_named and source.length is not None:
                    source.accumulates |= step[1] in _APPENDING
                    source.is_used |= step[1] not in _APPENDING and not path.updated
            elif is_container(source.value) and step[0] == ITEM and type(step[1]) in (int, str):
                if is_named or (id(source.value), step) in self.sources:
                    following = self._child(source, step, path.where)
                    # An index from the end depends on the length.
                    source.is_used |= type(step[1]) is int and step[1] < 0 and not path.updated
            else:
                self.escape(source)
                if at == len(path.steps) - 1 and not path.stored_into:
                    source.accumulates |= path.updated
                    source.is_indexed |= not path.updated
                source.is_used |= not path.updated
            if following is None:
                self._add_local_path(path, path.steps[at + 1 :])
                return
            source = following
        if path.stored_into == ITEM and is_container(source.value):
            return
        source.is_used |= not path.updated
        source.accumulates |= path.updated
        if path.stored_into != ATTRIBUTE:
            self.escape(source)

    def _attribute(
        self, source: Source, name: str, where: str, surely_applies: bool
    ) -> Source | None:
        """The source for a stored attribute. None for one that is computed, or is missing."""
        value = source.value
        definitions = _definitions(value if isinstance(value, type) else type(value), name)
        is_own = not isinstance(value, type) and name in _own_attributes(value)
        first = definitions[0] if definitions else MISSING
        if first is MISSING and not is_own:
            if hasattr(type(value), "__getattr__") or isinstance(value, ModuleType):
                self.escape(source)
                return None
            return self._child(source, (ATTRIBUTE, name), where) if surely_applies else None
        stored = not hasattr(type(first), "__get__") or type(first) is MemberDescriptorType
        if stored or (is_own and not inspect.isdatadescriptor(first)):
            return self._child(source, (ATTRIBUTE, name), where)
        for each in definitions:
            unbound = isinstance(value, type) and not isinstance(each, classmethod)
            self._method(each, None if unbound else source)
        kind = value if isinstance(value, type) else type(value)
        if not _is_library(kind.__module__):
            self._watch_definition(kind, name, where)
            is_method = callable(first) or isinstance(first, classmethod)
            if is_method and type(_own_attributes(value)) is dict:
                self._child(source, (SHADOWED, name), where)
        return None

    def _fixed_attribute(self, source: Source, name: str) -> Source:
        label = "self" if name == "__self__" else None
        part = self._child(source, (ATTRIBUTE, name), source.where, label)
        part.fixed = True
        return part

    def _child(self, parent: Source, step: Step, where: str, label: str | None = None) -> Source:
        parent = self._first.setdefault(id(parent.value), parent)
        key = id(parent.value), step
        if key not in self.sources:
            value = read(parent.value, step)
            label = label or parent.label + (f"[{step[1]!r}]" if step[0] == ITEM else f".{step[1]}")
            length = len(value) if is_container(value) else None
            fixed = isinstance(value, ModuleType) and _is_opaque(value)
            self.sources[key] = Source(parent, step, value, label, where, fixed, length)
        return self.sources[key]


def _is_library(module: Any) -> bool:
    """Whether the module's code can be assumed to read only what it is given."""
    return str(module).partition(".")[0] in _LIBRARIES


def _is_opaque(value: Any) -> bool:
    """Whether the search stops at this value."""
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, type):
        return _is_library(value.__module__)
    return value is MISSING or isinstance(value, (*PLAIN, Tensor, np.ndarray))


def _is_graph(value: Any) -> bool:
    return type(value).__module__ == "aioflow.graphs.decorator"  # importing it would be a cycle


def _is_library_wrapper(value: Any) -> bool:
    """Whether a library's decorator made this function of another.

    Not so for an `af.op`, whose function runs in each replay and reads what is current.
    """
    is_wrapper = isinstance(value, FunctionType) and hasattr(value, "__wrapped__")
    return is_wrapper and _is_library(_home(value)) and _home(value) != run_custom_op.__module__


def _home(function: FunctionType) -> Any:
    """The module of its code, which `functools.wraps` hides in `__module__`."""
    return function.__globals__.get("__name__")


def _keys_to_follow(container: Any) -> Iterable[Any]:
    if len(container) <= _MOST_ITEMS:
        return items_of(container)
    if Tensor not in map(type, container.values() if isinstance(container, Mapping) else container):
        return ()
    items = items_of(container)
    is_weights = type(next(iter(items.values()))) is Tensor
    return [key for key, item in items.items() if is_weights or type(item) is Tensor]


def _overloads(wrapper: Any) -> list[Any]:
    """Those of a `functools.singledispatch` function."""
    registry = getattr(wrapper, "registry", None)
    return list(registry.values()) if isinstance(registry, MappingProxyType) else []


def _definitions(kind: type, name: str) -> list[Any]:
    return [vars(each)[name] for each in kind.__mro__ if name in vars(each)]


def _own_attributes(value: Any) -> Any:
    kind: Any = type(value)
    try:
        return kind.__getattribute__(value, "__dict__")  # not through a `__getattr__`
    except (AttributeError, TypeError):
        return ()


def _attribute_names(value: Any) -> list[str]:
    members = [each for kind in type(value).__mro__ for each in vars(kind).items()]
    slots = [name for name, each in members if type(each) is MemberDescriptorType]
    return [name for name in (*_own_attributes(value), *slots) if not name.startswith("__")]
