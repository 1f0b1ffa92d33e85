"""Which waiting requests go next. No threads, clocks or I/O here."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from itertools import islice

from aioflow.serving.requests import Request


class Line:
    """Guarded by the session's lock. Each change can be repeated after an interrupt."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        # Ordered dicts, as a plain one takes ever longer to find its first after deletions.
        self._all: OrderedDict[Request, None] = OrderedDict()
        self._groups: dict[Hashable, OrderedDict[Request, None]] = {}
        self._full: OrderedDict[Hashable, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._all)

    @property
    def oldest(self) -> Request:
        return next(iter(self._all))

    @property
    def has_full_batch(self) -> bool:
        return bool(self._full)

    def add(self, request: Request) -> None:
        group = self._groups.get(request.key)
        if group is None:
            group = self._groups[request.key] = OrderedDict()
        group[request] = self._all[request] = None
        if len(group) >= self._max_size:
            self._full[request.key] = None

    def discard(self, request: Request) -> None:
        if request in self._all:
            self._remove(request.key, [request])

    def take(self, *, overdue: bool) -> list[Request]:
        """The oldest request's batch if that is `overdue`, and otherwise one that is full."""
        key = self.oldest.key if overdue else next(iter(self._full))
        batch = list(islice(self._groups[key], self._max_size))
        self._remove(key, batch)
        if key in self._full:
            self._full.move_to_end(key)  # so that a busy key keeps no other waiting
        return batch

    def take_all(self) -> list[Request]:
        taken = list(self._all)
        self._all, self._groups, self._full = OrderedDict(), {}, OrderedDict()
        return taken

    def _remove(self, key: Hashable, requests: list[Request]) -> None:
        group = self._groups.get(key) or OrderedDict()
        for request in requests:
            group.pop(request, None)
        if len(group) < self._max_size:
            self._full.pop(key, None)
        if not group:
            self._groups.pop(key, None)
        for request in requests:
            self._all.pop(request, None)
