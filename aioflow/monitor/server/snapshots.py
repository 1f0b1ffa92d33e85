"""What the session knows of itself, as plain data.

The job runs on meanwhile, so every container is copied in one step before it is read, and two
figures may be an instruction apart. No file is read here: each would hand the GIL to a busy job
for 5 ms, and the client can read /proc itself.
"""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections import Counter
from time import monotonic
from types import FrameType
from typing import Any

from aioflow import devices
from aioflow._platform import frames_of_threads
from aioflow.devices import CPU
from aioflow.devices.cpu.memory import cache
from aioflow.monitor import identity
from aioflow.monitor.protocol import Record
from aioflow.monitor.server import instructions
from aioflow.runtime import (
    Node,
    RunQueue,
    ThreadWorker,
    get_options,
    is_shutting_down,
    locate,
    scheduler,
    state,
    threads_of,
    user_frame,
)
from aioflow.tensor import allocated_holdings

_DEEPEST_STACK = 100


def overview() -> Record:
    workers = threads_of()
    pending = len(scheduler.pending)
    return {
        "name": identity.name(),
        "rank": identity.rank(),
        "resets": state.resets,
        "exiting": is_shutting_down(),
        "clock": monotonic(),
        "pending": pending,
        "ended": scheduler.issued - pending,
        "running": sum(each.current is not None for each in workers) + len(state.tasks),
        "stream_threads": scheduler.pool.thread_count(),
        "max_threads": get_options().max_threads,
    }


def threads(*, stacks: bool) -> list[Record]:
    """The threads that Python knows of."""
    workers = {worker.thread: worker for worker in threads_of()}
    frames = frames_of_threads() if stacks and not is_shutting_down() else {}
    frames.pop(threading.get_ident(), None)  # it is only answering, and would make a cycle
    return [
        {"tid": _tid(thread), "name": thread.name}
        | _role(thread, workers.get(thread))
        | {"stack": _stack(frames.get(thread.ident or 0))}
        for thread in threading.enumerate()
    ]


def streams() -> list[Record]:
    by_queue: dict[RunQueue, list[ThreadWorker]] = {}
    for worker in threads_of():
        by_queue.setdefault(worker.queue, []).append(worker)
    coroutines = Counter(each.queue for each in state.tasks.copy())
    return [
        _stream(queue, by_queue[queue], coroutines[queue])
        for queue in sorted(by_queue, key=lambda queue: queue.number)
    ]


def memory(limit: int) -> Record:
    sites: dict[tuple[str, int, int], Record] = {}
    on_host = 0
    for holding in allocated_holdings():
        frame = user_frame(holding.callsite)
        key = holding.device.name, id(frame[0]) if frame else 0, frame[1] if frame else 0
        if key not in sites:
            sites[key] = {"made_at": locate(frame), "bytes": 0, "tensors": 0}
        sites[key]["bytes"] += holding.nbytes
        sites[key]["tensors"] += 1
        on_host += holding.nbytes if holding.device is CPU else 0
    return {
        "queued": scheduler.held_bytes,
        "devices": _devices(on_host),
        "holders": _by_line(sites)[:limit],
    }


def _devices(on_host: int) -> list[Record]:
    # The cache knows of blocks that outlive their tensors; holdings, of arrays from elsewhere.
    live = max(on_host, cache.leased_bytes)
    found = [{"device": CPU.name, "pci_bus_id": None, "live": live, "cached": cache.cached_bytes}]
    return found + [_gpu(device) for device in devices.in_use() if device is not CPU]


def _gpu(gpu: Any) -> Record:
    if not gpu._usable:  # it has faulted, and must get no further call
        return {"device": gpu.name, "pci_bus_id": None, "live": None, "cached": None}
    live, cached = gpu._memory()
    return {"device": gpu.name, "pci_bus_id": _address(gpu), "live": live, "cached": cached}


@functools.cache
def _address(gpu: Any) -> str:
    return str(gpu._describe()["pci_bus_id"])


def _by_line(sites: dict[tuple[str, int, int], Record]) -> list[Record]:
    lines: dict[tuple[str, str | None], Record] = {}
    for (device, *_), site in sites.items():
        empty = {"made_at": site["made_at"], "device": device, "bytes": 0, "tensors": 0}
        line = lines.setdefault((device, site["made_at"]), empty)
        line["bytes"] += site["bytes"]
        line["tensors"] += site["tensors"]
    return sorted(lines.values(), key=lambda line: -line["bytes"])


def _tid(thread: threading.Thread) -> int | None:
    # In a forked child, Python goes on giving the main thread the id that it had in the parent.
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def _role(thread: threading.Thread, worker: ThreadWorker | None) -> Record:
    if worker is None:
        owner = "aioflow" if thread.name.startswith("aioflow-") else "user"
        return {"owner": owner, "stream": None, "instruction": None}
    instruction, since = _occupant(worker)
    doing = instruction and instructions.mention(instruction) | {
        "seconds": instructions.seconds_since(since)
    }
    return {"owner": worker.queue.owner, "stream": worker.queue.name, "instruction": doing}


def _occupant(worker: ThreadWorker) -> tuple[Node | None, float]:
    """The function that the thread is in, or the coroutine that is taking a step on it."""
    current, since = worker.current, worker.since
    if current is None and worker.loop is not None and (task := asyncio.current_task(worker.loop)):
        for coroutine, began in state.tasks.copy().items():
            if coroutine.task is task:
                return coroutine, began
    return current, since


def _stack(frame: FrameType | None) -> list[Record]:
    """Outermost first, as in a traceback."""
    stack: list[Record] = []
    while frame is not None and len(stack) < _DEEPEST_STACK:
        code = frame.f_code
        stack.append({"file": code.co_filename, "line": frame.f_lineno, "function": code.co_name})
        frame = frame.f_back
    return stack[::-1]


def _stream(queue: RunQueue, workers: list[ThreadWorker], coroutines: int) -> Record:
    now = monotonic()
    woken = [since for since in [worker.busy_since for worker in workers] if since]
    return {
        "id": queue.number,
        "name": queue.name,
        "device": getattr(workers[0].launcher, "gpu", CPU).name,
        "owner": queue.owner,
        "made_at": locate(queue.callsite),
        "tids": [worker.thread.native_id for worker in workers if worker.thread is not None],
        "pending": queue.pending,
        "running": sum(worker.current is not None for worker in workers) + coroutines,
        "ready": queue.ready,
        "completed": queue.completed,
        "busy_seconds": queue.busy_seconds + sum(now - since for since in woken),
    }
