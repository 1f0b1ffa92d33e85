"""Which waiting calls go next, and how many of them fit. No threads, clocks or I/O here."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from aioflow.serving.core.calls import Call

C = TypeVar("C", bound=Call)

# Ageing by time alone would put all of a long backlog ahead of urgent calls. So old calls are
# promoted only once this many batches in a row have left the oldest behind, and to half a batch.
_MOST_OVERTAKES = 4


class _ByPriority(Generic[C]):
    """Used like an `OrderedDict` of calls, but ordered by priority and then by arrival."""

    def __init__(self) -> None:
        self._levels: dict[float, OrderedDict[C, None]] = {}
        self._priorities: list[float] = []  # sorted
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[C]:
        return chain.from_iterable(map(self._levels.__getitem__, self._priorities))

    def __reversed__(self) -> Iterator[C]:
        for priority in reversed(self._priorities):
            yield from reversed(self._levels[priority])

    def __setitem__(self, call: C, _: None) -> None:
        if (level := self._levels.get(call.priority)) is None:
            level = self._levels[call.priority] = OrderedDict()
            insort(self._priorities, call.priority)
        level[call] = None
        self._length += 1

    def pop(self, call: C, _: None) -> None:
        if (level := self._levels.get(call.priority)) is not None and call in level:
            del level[call]
            self._length -= 1
            if not level:
                del self._priorities[bisect_left(self._priorities, call.priority)]
                del self._levels[call.priority]


class CallQueue(Generic[C]):
    """Calls in groups of equal key. Guarded by the session's lock."""

    def __init__(self, max_size: int, *, has_priorities: bool) -> None:
        self._max_size = max_size
        # Ordered dicts, as a plain one takes ever longer to find its first after deletions.
        self._new_group: Callable[[], Any] = _ByPriority if has_priorities else OrderedDict
        self._arrivals: OrderedDict[C, None] = OrderedDict()
        self._ranked: _ByPriority[C] | None = _ByPriority() if has_priorities else None
        self._groups: dict[Hashable, OrderedDict[C, None] | _ByPriority[C]] = {}
        self._full: OrderedDict[Hashable, None] = OrderedDict()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, call: object) -> bool:
        return call in self._arrivals

    @property
    def oldest(self) -> C:
        return next(iter(self._arrivals))

    @property
    def least_urgent(self) -> C:
        return next(reversed(self._ranked or self._arrivals))

    @property
    def has_full_batch(self) -> bool:
        return bool(self._full)

    @property
    def keys(self) -> list[Hashable]:
        return list(self._groups)

    def resize(self, max_size: int) -> None:
        self._max_size = max_size
        full = [key for key, group in self._groups.items() if len(group) >= max_size]
        self._full = OrderedDict.fromkeys(full)

    def add(self, call: C) -> None:
        try:
            group = self._groups.get(call.key)
            if group is None:
                group = self._groups[call.key] = self._new_group()
            group[call] = self._arrivals[call] = None
            if self._ranked is not None:
                self._ranked[call] = None
            if len(group) >= self._max_size:
                self._full[call.key] = None
        except BaseException:  # Ctrl-C must not leave it half in
            self._remove([call])
            raise

    def discard(self, call: C) -> None:
        if call in self._arrivals:
            self._remove([call])

    def group(self, key: Hashable) -> list[C]:
        """Up to a batch of the calls with this key, the most urgent first."""
        return list(islice(self._groups.get(key, ()), self._max_size))

    def next_batch(self, aged_before: float, *, full_only: bool = False) -> list[C]:
        """The calls that should go next, in order. Any that arrived `aged_before` have aged."""
        oldest = self.oldest
        starved = self._overtakes >= _MOST_OVERTAKES and oldest.arrived <= aged_before
        first = oldest if starved or self._ranked is None else next(iter(self._ranked))
        if full_only and (self._ranked is None or first.key not in self._full):
            return self.group(next(iter(self._full)))
        if not starved:
            return self.group(first.key)
        aged = islice(self._arrivals, max(self._max_size // 2, 1))
        promoted = [each for each in aged if each.key == first.key and each.arrived <= aged_before]
        return list(dict.fromkeys([*promoted, *self.group(first.key)]))[: self._max_size]

    def take(self, batch: Sequence[C]) -> None:
        """Remove calls of one key, which go together."""
        oldest, key = self.oldest, batch[0].key
        self._remove(batch)
        if self._ranked is not None:
            self._overtakes = self._overtakes + 1 if oldest in self._arrivals else 0
        if key in self._full:
            self._full.move_to_end(key)  # so that a busy key keeps no other waiting

    def take_all(self) -> list[C]:
        taken = list(self._arrivals)
        self._arrivals, self._groups, self._full = OrderedDict(), {}, OrderedDict()
        self._ranked = None if self._ranked is None else _ByPriority()
        return taken

    def _remove(self, calls: Sequence[C]) -> None:
        key = calls[0].key
        group = self._groups.get(key) or OrderedDict()
        for call in calls:
            group.pop(call, None)
        if len(group) < self._max_size:
            self._full.pop(key, None)
        if not group:
            self._groups.pop(key, None)
        if self._ranked is not None:
            for call in calls:
                self._ranked.pop(call, None)
        for call in calls:
            self._arrivals.pop(call, None)


def most_that_fit(count: int, fits: Callable[[int], bool]) -> int:
    """The largest n up to `count` that `fits`, given that all below it do too."""
    if not count or fits(count):
        return count
    return bisect_left(range(1, count), True, key=lambda n: not fits(n))
