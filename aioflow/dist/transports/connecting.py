"""The process's one attempt to reach the other ranks: by MPI if it has a world, or else gloo."""

from __future__ import annotations

import os
import sys
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from aioflow._platform import HelperThread
from aioflow.dist.transports.interface import Connection
from aioflow.dist.transports.mpi import MpiConnection
from aioflow.runtime import (
    AioflowError,
    ForkError,
    Placement,
    find_placement,
    get_options,
    has_mpi_world,
    hooks,
)

# Tells a rank from its children, which inherit the launcher's variables too.
_OWNER_VARIABLE = "AIOFLOW_RANK_PID"

_attempt: Future[Connection] | None = None
_starting = threading.Lock()  # guards setting `_attempt`
_inherited: list[object] = []  # their destructors would act on the parent's connections


def connect(store: Any = None) -> Future[Connection] | None:
    """Join the other ranks in the background, once. None if there are none.

    `store` is a torch store that the ranks already share.
    """
    global _attempt
    if _attempt is None and (place := find_placement()).world_size > 1:
        get_options()  # starts the session, whose exit hook tells the other ranks
        with _starting:
            if _attempt is None:
                _attempt = _start(place, store)
    return _attempt


def attempt() -> Future[Connection] | None:
    return _attempt


def _start(place: Placement, store: Any) -> Future[Connection]:
    pid = str(os.getpid())
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    # A child that has met the others through a store is a rank, as `mp.spawn` makes them.
    is_rank = store is not None and not has_mpi_world()
    if not is_rank and (is_child or os.environ.setdefault(_OWNER_VARIABLE, pid) != pid):
        return _refused_in_child()
    if has_mpi_world():
        # Without this MPICH spins until the last rank starts. Set here, so that it holds on every
        # rank whichever thread initialises MPI.
        os.environ.setdefault("MPIR_CVAR_INIT_SKIP_PMI_BARRIER", "0")
        return HelperThread[Connection](partial(MpiConnection, place), "aioflow-connect").outcome
    try:  # on this thread: two threads that import torch at once may each see half of it
        from aioflow.dist.transports.gloo import GlooConnection
    except ImportError as error:
        return _failed(
            AioflowError(
                f"this launcher gives no MPI world, so the ranks need torch, which did not load "
                f"({error}); install aioflow with the `torch` extra, or launch with `aioflow run`"
            )
        )
    join = partial(GlooConnection, place, store)
    return HelperThread[Connection](join, "aioflow-connect").outcome


def _refused_in_child() -> Future[Connection]:
    return _failed(ForkError("this process is the child of a rank, and cannot communicate"))


def _failed(error: Exception) -> Future[Connection]:
    failed: Future[Connection] = Future()
    failed.set_exception(error)
    return failed


def _after_fork() -> None:
    global _attempt, _starting
    _inherited.append(_attempt)
    _attempt, _starting = _attempt and _refused_in_child(), threading.Lock()


hooks.forked.append(_after_fork)
