"""Notices at once when another rank on this machine dies, by watching its process."""

from __future__ import annotations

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


class LocalRanks:
    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        own = _this_process()
        everyone = [_Process(*each) for each in all_gather(tuple(own))]
        self._ranks: dict[int, int] = {}  # by descriptor
        self._exits = select.poll()
        for other, each in enumerate(everyone):
            is_local = own.machine is not None and each.machine == own.machine
            visible = other != rank and is_local and each.pid_namespace == own.pid_namespace
            # A rank that cannot be watched is found by the timeout instead.
            if visible and (descriptor := watch_process(each.pid)) is not None:
                self._ranks[descriptor] = other
                self._exits.register(descriptor, select.POLLIN)

    def dead(self) -> list[int]:
        """The ranks whose process has ended. The transport might wait for them."""
        return [self._ranks[descriptor] for descriptor, _ in self._exits.poll(0)]


def _this_process() -> _Process:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return _Process(boot, os.readlink("/proc/self/ns/pid"), os.getpid())
    except OSError:
        return _Process(None, None, os.getpid())
