"""One graph's programs, by signature, and the list of graphs that are alive."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any, Final

import numpy as np
from mypy_extensions import mypyc_attr

from aioflow.graphs import pytree
from aioflow.graphs.execution.program import Program
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.trace import guards, recorder, sources
from aioflow.runtime import Callsite, ClosedError, get_options, hooks
from aioflow.tensor import Tensor, as_tensors, awaited_array, tracer

_ARGUMENT_LEAVES: Any = (Tensor, np.ndarray)
_MOST_VARIANTS: Final = 3
_RETRACES_TO_WARN: Final = 16
_tracer: Final[Any] = tracer.get

# Needs no lock: adding, discarding and copying are each one step.
_alive: set[weakref.ref[Cache]] = set()


@mypyc_attr(weakrefs=True)
class Cache:
    """Looking a program up takes no lock; tracing does, so that it happens once."""

    def __init__(self, name: str, size: int, origin: Callsite) -> None:
        self.name, self.size, self.origin = name, size, origin
        self.resources = Resources(name, origin)
        self.programs: dict[Hashable, Program] = {}
        self.closed = False
        self.calls = self.traces = 0
        self._retraces = self._last_retrace = 0  # how many calls in a row, and the last of them
        self._warned: set[str] = set()
        self._by_specs: dict[Hashable, Program] = {}
        self.lock: Any = threading.RLock()
        _alive.add(weakref.ref(self, _alive.discard))

    def call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Replay the function; or call it, inside another trace or on overlapping arguments."""
        if _tracer() is None:
            program, tensors = None if keywords else self._by_specs.get(_specs_key(args)), args
            if program is None or (program.guard is not None and program.guard(function)):
                program, tensors = self.find(function, args, keywords, calling=True)
            self.calls += 1
            program.last_used = self.calls
            if program.accepts(tensors):
                return program.call(tensors, self.resources)
        self.check_open()
        return function(*args, **keywords)

    def find(
        self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], calling: bool = False
    ) -> tuple[Program, tuple[Any, ...]]:
        """The program for these arguments, and the tensors among them."""
        self.check_open()
        leaves: list[Any] = []
        given = (args, dict(sorted(keywords.items()))) if keywords else args
        tree = pytree.flatten(given, leaves, _ARGUMENT_LEAVES)
        arrays = [at for at, each in enumerate(leaves) if type(each) is np.ndarray]
        if arrays:
            leaves = as_tensors(self.name, leaves)
        specs = [each._latest_spec() for each in leaves]
        shapes = [
            (spec.shape, getattr(spec.dtype, "str", None), spec.device.name) for spec in specs
        ]
        key = tree, bool(keywords), get_options().device, *shapes
        try:
            program = self.programs.get(key)
        except TypeError:
            raise TypeError(self._unhashable(tree)) from None
        if program is None or _change(program, function):
            traced = partial(recorder.call_with, self.name, function, tree, bool(keywords))
            record = partial(recorder.record, self.name, traced, specs)
            try:
                program = self._compile(key, function, tree, record)
            except recorder.TraceError:
                if all(spec.nbytes >= 0 for spec in specs):
                    raise
                for each in leaves:  # the function may have asked for a shape that is pending
                    awaited_array(each) if each._spec.nbytes < 0 else None
                return self.find(function, args, keywords, calling)
        if calling and arrays and any(at in arrays for at in program.updated):
            self._warn_once(
                "updates an argument that is a NumPy array, but gets only a copy of it; "
                "pass a tensor"
            )
        program.last_used = self.calls
        if not keywords and all(type(x) is Tensor and x._spec.nbytes >= 0 for x in args):
            with self.lock:
                if self.programs.get(key) is program and len(self._by_specs) < self.size:
                    self._by_specs[_specs_key(args)] = program
        return program, tuple(leaves)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"graph {self.name!r} is closed; make a new one")

    def close(self) -> None:
        self.closed = True
        self.programs, self._by_specs = {}, {}
        self.resources.close()

    def _compile(self, key: Hashable, function: Any, tree: Any, record: Any) -> Program:
        with self.lock:
            old = self.programs.get(key)
            change = None if old is None else _change(old, function)
            if old is not None and change is None:
                return old
            variants = [] if old is None else [old, *old.variants]
            fitting = [each for each in variants if _change(each, function) is None]
            program = fitting[0] if fitting else self._trace(function, tree, record)
            programs = self.programs
            if old is not None:
                old.variants, self._by_specs = [], {}
                others = [each for each in variants if each is not program]
                program.variants = [x for x in others if _may_fit(x, function)][:_MOST_VARIANTS]
                # The other signatures would keep replaced weights in memory.
                for stale in [at for at, x in programs.items() if not _may_fit(x, function)]:
                    del programs[stale]
            elif len(programs) >= self.size:
                del programs[min(programs, key=lambda each: programs[each].last_used)]
                self._by_specs = {}
            programs[key] = program
            if change is not None and not fitting:
                self._count_retrace(change)
            return program

    def _trace(self, function: Any, tree: Any, record: Any) -> Program:
        read = sources.of(function, pytree.plain_values(tree))
        recording, guard = guards.trace(self.name, read, record)
        program = Program(self.name, recording, self.resources)
        program.guard = guard
        self.check_open()
        self.traces += 1
        return program

    def _count_retrace(self, change: Any) -> None:
        self._retraces = self._retraces + 1 if self.calls <= self._last_retrace + 1 else 1
        self._last_retrace = self.calls
        if self._retraces == _RETRACES_TO_WARN:
            self._warn_once(
                f"is traced again at every call, which is slow, because {change.label} keeps "
                f"changing; it is read at {change.where}. Keep it in a tensor and update that in "
                "place, or pass it as a tensor argument"
            )

    def _warn_once(self, words: str) -> None:
        if words not in self._warned:
            self._warned.add(words)
            warnings.warn(f"graph {self.name!r} {words}", RuntimeWarning, stacklevel=1)

    def _unhashable(self, tree: pytree.Tree) -> str:
        kind = "something"
        for value in pytree.plain_values(tree):
            kind = type(value).__name__
            try:
                hash(value)
            except TypeError:
                break
        return (
            f"{self.name}: an argument that is no tensor is part of the graph's signature, so it "
            f"must be hashable, which a {kind} is not"
        )


def _change(program: Program, function: Any) -> Any:
    """What the function would now find other than it did in this program's trace, if anything."""
    return None if program.guard is None else program.guard(function)


def _may_fit(program: Program, function: Any) -> bool:
    change = _change(program, function)
    return change is None or bool(change.may_revert)


def _specs_key(args: tuple[Any, ...]) -> Hashable:
    """Most calls pass only tensors, with specs that are the very objects seen before."""
    key: list[Any] = [x._spec if isinstance(x, Tensor) else None for x in args]
    key.append(get_options().device)
    return tuple(key)


def _caches() -> list[Cache]:
    caches = [reference() for reference in _alive.copy()]
    return [each for each in caches if each is not None and not each.closed]


def _close_all() -> None:
    for cache in _caches():
        cache.close()


def _release_memory() -> None:
    for cache in _caches():
        cache.resources.workspaces.clear()


def _renew_in_child() -> None:
    for cache in _caches():
        cache.lock = threading.RLock()


def _activities() -> list[dict[str, Any]]:
    return [
        {
            "name": cache.name,
            "signatures": len(cache.programs),
            "traces": cache.traces,
            "calls": cache.calls,
            "threads": cache.resources.threads,
            "bytes": cache.resources.workspaces.nbytes,
        }
        for cache in _caches()
        if cache.traces
    ]


hooks.close_graphs.append(_close_all)
hooks.release_memory.insert(0, _release_memory)  # before the caches that its blocks go back to
hooks.forked.append(_renew_in_child)
hooks.activities["graphs"] = _activities
