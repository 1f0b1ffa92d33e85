"""How the layers above take part in the session's life. They add to these when imported."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure
    from aioflow.runtime.core.node import Node
    from aioflow.runtime.execution.worker import ThreadWorker

    # Told of a node that has run, its failure, its worker (not a coroutine's), and its times.
    Tracer = Callable[[Node, Failure | None, ThreadWorker | None, float, float], None]


@dataclasses.dataclass
class Hooks:
    release_memory: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    forked: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # The session has started, or its options have changed.
    configured: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # A reset or the exit has cancelled the pending work; open streams of values are to end too.
    cancelled: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # Background work is given up for a reset and as exit begins, and for good at its end.
    pause_background: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_background: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_graphs: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    close_communicators: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    closed: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # For `aioflow inspect`, by kind: a flat record with a "name" for each batcher or the like.
    activities: dict[str, Callable[[], list[dict[str, Any]]]] = dataclasses.field(
        default_factory=dict
    )
    tracer: Tracer | None = None
    device_tracer: Callable[[Node, float, float], None] | None = None
    share_cores: Callable[[], None] = lambda: None  # the number of busy streams has changed
    find_device: Callable[[Any], Any] = lambda name: name


hooks = Hooks()
