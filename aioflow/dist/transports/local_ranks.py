"""The other ranks on this machine: whether they live, and how they share its cores."""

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


class Neighbours:
    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        own = _this_process()
        everyone = dict(enumerate(_Process(*each) for each in all_gather(tuple(own))))
        local = {r: each for r, each in everyone.items() if own.machine == each.machine is not None}
        rivals = [r for r, each in local.items() if each.cores == own.cores]
        self._share: list[int] = []
        if 1 < len(rivals) <= len(own.cores):
            self._share = own.cores[rivals.index(rank) :: len(rivals)]
        self._ranks: dict[int, int] = {}  # by descriptor
        self._endings = select.poll()
        for other, each in local.items():
            visible = other != rank and each.pid_namespace == own.pid_namespace
            # One that cannot be watched is named by the timeout instead.
            if visible and (descriptor := watch_process(each.pid)) is not None:
                self._ranks[descriptor] = other
                self._endings.register(descriptor, select.POLLIN)

    def dead(self) -> list[int]:
        """Those whose process has ended. MPI itself would wait for them."""
        return [self._ranks[descriptor] for descriptor, _ in self._endings.poll(0)]

    def move_apart(self) -> None:
        """Put this thread on a core of this rank's own.

        Ranks transfer at the same moments, and if two do so on one core, the computation there
        holds all ranks up. It is not left bound, as threads that it starts would inherit that.
        """
        if self._share:
            with contextlib.suppress(OSError):
                allowed = os.sched_getaffinity(0)
                os.sched_setaffinity(0, self._share)
                os.sched_setaffinity(0, allowed)


def _this_process() -> _Process:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        cores = sorted(os.sched_getaffinity(0))
        return _Process(boot, os.readlink("/proc/self/ns/pid"), os.getpid(), cores)
    except OSError:
        return _Process(None, None, os.getpid(), [])
