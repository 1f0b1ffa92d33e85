"""The other ranks on this machine: whether they are alive, and how they share its cores."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from aioflow._platform import watch_process


class _Process(NamedTuple):
    machine: str | None
    pid_namespace: str | None
    pid: int
    cores: list[int]


class LocalRanks:
    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        own = _this_process()
        everyone = dict(enumerate(_Process(*each) for each in all_gather(tuple(own))))
        local = {r: each for r, each in everyone.items() if own.machine == each.machine is not None}
        same_cores = [r for r, each in local.items() if each.cores == own.cores]
        self._own_cores: list[int] = []
        if 1 < len(same_cores) <= len(own.cores):
            self._own_cores = own.cores[same_cores.index(rank) :: len(same_cores)]
        self._ranks: dict[int, int] = {}  # by descriptor
        self._exits = select.poll()
        for other, each in local.items():
            visible = other != rank and each.pid_namespace == own.pid_namespace
            # A rank that cannot be watched is found by the timeout instead.
            if visible and (descriptor := watch_process(each.pid)) is not None:
                self._ranks[descriptor] = other
                self._exits.register(descriptor, select.POLLIN)

    def dead(self) -> list[int]:
        """The ranks whose process has ended. The transport might wait for them."""
        return [self._ranks[descriptor] for descriptor, _ in self._exits.poll(0)]

    def migrate_to_own_core(self) -> None:
        """Move this thread to a core that no other rank's progress thread is moved to.

        Ranks transfer at the same moments, so two such threads on one core slow every rank. The
        thread is not left pinned, since threads that it starts would inherit that.
        """
        if self._own_cores:
            with contextlib.suppress(OSError):
                allowed = os.sched_getaffinity(0)
                os.sched_setaffinity(0, self._own_cores)
                os.sched_setaffinity(0, allowed)


def _this_process() -> _Process:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        cores = sorted(os.sched_getaffinity(0))
        return _Process(boot, os.readlink("/proc/self/ns/pid"), os.getpid(), cores)
    except OSError:
        return _Process(None, None, os.getpid(), [])
