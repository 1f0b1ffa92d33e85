"""One graph's programs, by signature, and the list of graphs that are alive."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from aioflow import devices
from aioflow.graphs import tracing, trees
from aioflow.graphs.program import Program
from aioflow.graphs.resources import Resources
from aioflow.runtime.errors import ClosedError
from aioflow.runtime.ledger import hooks, ledger
from aioflow.runtime.origin import Origin
from aioflow.tensor import importing
from aioflow.tensor.tensor import Tensor

_ARGUMENT_LEAVES = (Tensor, np.ndarray)

# Needs no lock: adding, discarding and copying are each one step.
_alive: set[weakref.ref[Cache]] = set()


class Cache:
    """Looking a program up takes no lock; tracing does, so that it happens once."""

    def __init__(self, name: str, size: int, origin: Origin) -> None:
        self.name, self.size, self.origin = name, size, origin
        self.resources = Resources(name, origin)
        self.programs: dict[Hashable, Program] = {}
        self.closed = False
        self.calls = self.traces = 0
        self._last_used: dict[Program, int] = {}
        self._by_specs: dict[Hashable, Program] = {}
        self._lock = threading.RLock()
        _alive.add(weakref.ref(self, _alive.discard))

    def find(
        self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Program, Sequence[Tensor]]:
        """The program for these arguments, and the tensors among them."""
        self.check_open()
        if not ledger.started:
            ledger.start()
        # Most calls pass only tensors, with specs that are the very objects seen before.
        quick = ledger.options.device, *[x._spec if type(x) is Tensor else None for x in args]
        if not keywords and (program := self._by_specs.get(quick)) is not None:
            self._last_used[program] = self.calls
            return program, args
        leaves: list[Any] = []
        given = (args, dict(sorted(keywords.items()))) if keywords else args
        tree = trees.flatten(given, leaves, _ARGUMENT_LEAVES)
        if np.ndarray in map(type, leaves):
            leaves = self._as_tensors(leaves)
        specs = [each._latest_spec() for each in leaves]
        shapes = [
            (spec.shape, getattr(spec.dtype, "str", None), spec.device.name) for spec in specs
        ]
        key = tree, bool(keywords), ledger.options.device, *shapes
        try:
            program = self.programs.get(key)
        except TypeError:
            raise TypeError(self._unhashable(tree)) from None
        if program is None:

            def traced(*stand_ins: Tensor) -> Any:
                given = trees.rebuild(tree, iter(stand_ins))
                return function(*given[0], **given[1]) if keywords else function(*given)

            try:
                program = self._compile(key, lambda: tracing.record(self.name, traced, specs))
            except tracing.TraceError:
                if all(spec.nbytes >= 0 for spec in specs):
                    raise
                for each in leaves:  # the function may have asked for a shape that is pending
                    each._awaited_array() if each._spec.nbytes < 0 else None
                return self.find(function, args, keywords)
        self._last_used[program] = self.calls
        if not keywords and None not in quick and all(each._spec.nbytes >= 0 for each in args):
            with self._lock:
                if self.programs.get(key) is program and len(self._by_specs) < self.size:
                    self._by_specs[quick] = program
        return program, leaves

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"graph {self.name!r} is closed; make a new one")

    def close(self) -> None:
        self.closed = True
        self.programs, self._last_used, self._by_specs = {}, {}, {}
        self.resources.close()

    def _compile(self, key: Hashable, record: Callable[[], tracing.Recording]) -> Program:
        with self._lock:
            program = self.programs.get(key)
            if program is None:
                program = Program(self.name, record(), self.resources)
                self.check_open()
                self.traces += 1
                programs, used = self.programs, self._last_used
                if len(programs) >= self.size:
                    del programs[min(programs, key=lambda each: used.get(programs[each], 0))]
                    self._by_specs = {}
                programs[key] = program
                self._last_used = {each: used.get(each, 0) for each in programs.values()}
            return program

    def _as_tensors(self, leaves: list[Any]) -> list[Tensor]:
        device = devices.find(next((each.device for each in leaves if type(each) is Tensor), None))
        return [
            each if type(each) is Tensor else importing.from_host(self.name, each, device)
            for each in leaves
        ]

    def _unhashable(self, tree: trees.Tree) -> str:
        kind = "something"
        for value in trees.plain_values(tree):
            kind = type(value).__name__
            with contextlib.suppress(TypeError):
                hash(value)
                continue
            break
        return (
            f"{self.name}: an argument that is no tensor is part of the graph's signature, so it "
            f"must be hashable, which a {kind} is not"
        )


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
        cache._lock = threading.RLock()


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
