"""Where this rank is: the user's line that it is on, and the collective that it is in."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from aioflow._platform import frames_of_threads, users_frame
from aioflow.monitor.protocol import Record
from aioflow.runtime import hooks, is_shutting_down, placement_or_alone, threads_of

_TORCH_COLLECTIVES = os.path.join("torch", "distributed", "distributed_c10d.py")
_RUNNING_A_LOOP = asyncio.Runner.run.__code__


def describe() -> Record:
    (ours,) = hooks.activities.get("collectives", list)() or [{}]
    frames = {} if is_shutting_down() else frames_of_threads()
    frames.pop(threading.get_ident(), None)  # holding our own frame would make a reference cycle
    frame = _working_frame(frames)
    own = users_frame(frame)
    line = own and f"{own.f_code.co_filename}:{own.f_lineno}"
    return {
        # Tells two jobs of one script apart. mpiexec's ranks share a parent, its proxy.
        "job": os.environ.get("MASTER_PORT") or str(os.getppid()),
        "world_size": placement_or_alone().world_size,
        "line": line or ours.get("issued_at"),
        "collective": ours.get("next") or _torch_collective(frame) or _recorded_by_torch(),
        "waiting_for": ours.get("waiting_for"),
        "issued": ours.get("issued", 0) + _issued_through_torch(),
    }


def _working_frame(frames: dict[int, FrameType]) -> FrameType | None:
    """The main thread's. If its event loop is idle, a busy stream's, or else the main task's."""
    main = frames.get(threading.main_thread().ident or 0)
    for frame in _outwards(main):
        if frame is users_frame(main):
            break
        if frame.f_code is _RUNNING_A_LOOP:
            busy = [each.thread for each in threads_of() if each.current is not None]
            others = [frames.get(thread.ident or 0) for thread in busy if thread is not None]
            others += reversed(list(_awaiting(frame.f_locals.get("task"))))
            return next((each for each in others if users_frame(each)), main)
    return main


def _awaiting(task: Any) -> Iterator[FrameType]:
    """The frames of a suspended task, outermost first."""
    coroutine = task and task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _torch_collective(innermost: FrameType | None) -> str | None:
    """The function of `torch.distributed` that the thread is in, whatever the back end."""
    codes = [frame.f_code for frame in _outwards(innermost)]
    names = [code.co_name for code in codes if code.co_filename.endswith(_TORCH_COLLECTIVES)]
    return names[-1] if names else None


def _recorded_by_torch() -> str | None:
    """The oldest unfinished call in torch's flight recorder, which also has those of DDP's C++."""
    c10d = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    for dump in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
            for entry in json.loads(getattr(c10d, dump)(onlyActive=True))["entries"]:
                if not entry["retired"]:
                    return str(entry["profiling_name"]).rpartition(":")[2]
    return None


def _issued_through_torch() -> int:
    """gloo and NCCL count the collectives of the default group."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        world = sys.modules["torch.distributed"].group.WORLD
        return int(world._get_sequence_number_for_group())  # noqa: SLF001
    return 0
