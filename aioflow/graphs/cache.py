"""One graph's programs, by signature, and the registry of graphs that are alive."""

from __future__ import annotations

import logging
import threading
import warnings
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any, Final

import numpy as np
from mypy_extensions import mypyc_attr

from aioflow.graphs.execution.program import Program
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.trace import arguments, guards, recorder, sources
from aioflow.runtime import (
    Callsite,
    ClosedError,
    TreeDef,
    get_options,
    hooks,
    tree_constants,
    tree_flatten,
    type_name,
)
from aioflow.tensor import Tensor, as_tensors, awaited_array, tracer

ARRAY_TYPES: Final[Any] = (Tensor, np.ndarray)
_MAX_VARIANTS: Final = 3  # besides the current one
_RETRACES_TO_WARN: Final = 16
_tracer: Final[Any] = tracer.get
_log: Final[Any] = logging.getLogger("aioflow.graph")

# Needs no lock: adding, discarding and copying are each atomic.
_alive: set[weakref.ref[Cache]] = set()


class Signature:
    """A call's arguments, split into its tensors and a key that stands for all the rest."""

    def __init__(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        leaves: list[Any] = []
        self.has_keywords = bool(keywords)
        given = (args, dict(sorted(keywords.items()))) if keywords else args
        self.tree: TreeDef = tree_flatten(given, leaves, ARRAY_TYPES)
        self.numpy_positions = [at for at, x in enumerate(leaves) if type(x) is np.ndarray]
        self.tensors: tuple[Any, ...] = tuple(
            as_tensors(name, leaves) if self.numpy_positions else leaves
        )
        self.specs: list[Any] = []
        self.key: Hashable = None
        self.read_specs()

    def read_specs(self) -> None:
        self.specs = [each._latest_spec() for each in self.tensors]
        # NumPy takes None for float64 when it compares dtypes.
        shapes = [(x.shape, x.dtype is None, x.dtype, x.device.name) for x in self.specs]
        self.key = self.tree, self.has_keywords, get_options().device, *shapes


@mypyc_attr(weakrefs=True)
class Cache:
    """Looking a program up waits for no lock. Tracing holds `lock`, so that it happens once."""

    def __init__(self, name: str, size: int, callsite: Callsite, pads: bool) -> None:
        self.name, self.size, self.callsite = name, size, callsite
        self.pads = pads  # whether the function gets padded copies of the caller's containers
        self.resources = Resources(name, callsite)
        self.programs: dict[Hashable, Program] = {}
        self.closed = False
        self.calls = self.traces = 0
        self.lock: Any = threading.RLock()
        self._by_specs: dict[Hashable, Program] = {}  # a faster index, by `_specs_key`
        self._retraces_in_a_row = 0
        self._last_retraced_call = 0
        self._warned: set[str] = set()
        _alive.add(weakref.ref(self, _alive.discard))

    def call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if _tracer() is not None:  # its ops become part of the graph that is being traced
            self.check_open()
            return function(*args, **keywords)
        program = None if keywords else self._by_specs.get(_specs_key(args))
        if program is not None and _failed_guard(program, function) is None:
            return self._run(program, args, function, args, keywords)
        signature = Signature(self.name, args, keywords)
        return self.run(self.find(function, signature), signature, function, args, keywords)

    def run(
        self,
        program: Program,
        signature: Signature,
        function: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Any:
        """The rest of a call, once its program has been found."""
        self.check_open()
        if any(at in program.updated for at in signature.numpy_positions):
            self._warn_once(
                "updates an argument that is a NumPy array, but gets only a copy of it; "
                "pass a tensor"
            )
        indexable = not keywords and all(type(x) is Tensor and x._spec.nbytes >= 0 for x in args)
        if indexable and self.lock.acquire(False):  # another thread may be tracing
            try:
                if self.programs.get(signature.key) is program and len(self._by_specs) < self.size:
                    self._by_specs[_specs_key(args)] = program
            finally:
                self.lock.release()
        return self._run(program, signature.tensors, function, args, keywords)

    def lookup(self, function: Any, signature: Signature) -> Program | None:
        """The program for this signature, if there is one and it is up to date."""
        self.check_open()
        try:
            program = self.programs.get(signature.key)
        except TypeError:
            raise TypeError(self._describe_unhashable(signature.tree)) from None
        return None if program is None or _failed_guard(program, function) else program

    def find(self, function: Any, signature: Signature) -> Program:
        """`lookup`, which traces the function if it has to."""
        program = self.lookup(function, signature)
        if program is None:
            try:
                with self.lock:
                    program = self._add(function, signature)
            except recorder.TraceError:
                if all(spec.nbytes >= 0 for spec in signature.specs):
                    raise
                # The function may have asked for a shape that depends on data: wait, and retry.
                for tensor in signature.tensors:
                    if tensor._spec.nbytes < 0:
                        awaited_array(tensor)
                signature.read_specs()
                return self.find(function, signature)
        program.last_used = self.calls
        return program

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"graph {self.name!r} is closed; make a new one")

    def close(self) -> None:
        self.closed = True
        self.programs, self._by_specs = {}, {}
        self.resources.close()

    def _run(
        self,
        program: Program,
        tensors: tuple[Any, ...],
        function: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Any:
        self.calls += 1
        program.last_used = self.calls
        return program.call(tensors) if program.accepts(tensors) else function(*args, **keywords)

    def _add(self, function: Any, signature: Signature) -> Program:
        """Make a program the current one for its signature: an earlier variant, or a new trace."""
        old = self.programs.get(signature.key)
        change = None if old is None else _failed_guard(old, function)
        if old is not None and change is None:  # another thread has just traced it
            return old
        variants = [] if old is None else [old, *old.variants]
        valid = [each for each in variants if _failed_guard(each, function) is None]
        program = valid[0] if valid else self._trace(function, signature)
        programs = self.programs
        if old is not None:
            old.variants, self._by_specs = [], {}
            others = [x for x in variants if x is not program and not _is_obsolete(x, function)]
            program.variants = others[:_MAX_VARIANTS]
            # The programs of other signatures would keep replaced weights in memory.
            for key in [key for key, x in programs.items() if _is_obsolete(x, function)]:
                del programs[key]
        elif len(programs) >= self.size:
            del programs[min(programs, key=lambda each: programs[each].last_used)]
            self._by_specs = {}
        programs[signature.key] = program
        if change is not None and not valid:
            self._count_retrace(change)
        return program

    def _trace(self, function: Any, signature: Signature) -> Program:
        name, tree = self.name, signature.tree
        changes: list[str] = []
        traced = partial(arguments.call_with, changes, function, tree, signature.has_keywords)
        record = partial(recorder.record, name, traced, signature.specs)
        found = sources.find_sources(function, tree_constants(tree))
        recording, guard = guards.record_with_guard(name, found, record)
        if changes and self.pads:
            raise recorder.TraceError(f"graph {name!r}{changes[0]}")
        if changes and changes[0] not in self._warned:  # logged, as its results are right
            self._warned.add(changes[0])
            _log.warning("graph %r%s. Until then it runs as eager ops", name, changes[0])
        program = Program(name, recording, self.resources)
        program.guard, program.runs_eagerly = guard, bool(changes)
        self.check_open()
        self.traces += 1
        return program

    def _count_retrace(self, change: Any) -> None:
        consecutive = self.calls <= self._last_retraced_call + 1
        self._retraces_in_a_row = self._retraces_in_a_row + 1 if consecutive else 1
        self._last_retraced_call = self.calls
        if self._retraces_in_a_row == _RETRACES_TO_WARN:
            self._warn_once(
                f"is traced again at every call, which is slow, because {change.label} keeps "
                f"changing; it is read at {change.where}. Keep it in a tensor and update that in "
                "place, or pass it as a tensor argument"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"graph {self.name!r} {message}", RuntimeWarning, stacklevel=1)

    def _describe_unhashable(self, tree: TreeDef) -> str:
        kind = "something"
        for value in tree_constants(tree):
            kind = type_name(value)
            try:
                hash(value)
            except TypeError:
                break
        return (
            f"{self.name}: an argument that is no tensor is part of the graph's signature, so it "
            f"must be hashable, which a {kind} is not"
        )


def _failed_guard(program: Program, function: Any) -> Any:
    """A `guards.Change` if something that the function reads has changed since this trace."""
    return None if program.guard is None else program.guard(function)


def _is_obsolete(program: Program, function: Any) -> bool:
    change = _failed_guard(program, function)
    return change is not None and not change.may_revert


def _specs_key(args: tuple[Any, ...]) -> Hashable:
    """A cheap key for the usual call, which passes only tensors. Specs compare by identity."""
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
        cache.lock, cache.resources.compile_lock = threading.RLock(), threading.RLock()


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
hooks.release_memory.insert(0, _release_memory)  # first: its blocks go to the other caches
hooks.forked.append(_renew_in_child)
hooks.activities["graphs"] = _activities
