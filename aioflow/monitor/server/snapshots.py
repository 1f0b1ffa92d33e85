"""The session's counts, threads and streams, as plain data.

The job runs on meanwhile, so every container is copied in one step before it is read, and two
figures may be an instruction apart. No file is read here: each would hand the GIL to a busy job
for 5 ms, and the client can read /proc itself.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections import Counter
from time import monotonic
from types import FrameType

from aioflow._platform import frames_of_threads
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
)

_MAX_STACK_DEPTH = 100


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
    frames.pop(threading.get_ident(), None)  # holding our own frame would make a reference cycle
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


def _tid(thread: threading.Thread) -> int | None:
    # In a forked child, Python goes on giving the main thread the id that it had in the parent.
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def _role(thread: threading.Thread, worker: ThreadWorker | None) -> Record:
    if worker is None:
        owner = "aioflow" if thread.name.startswith("aioflow-") else "user"
        return {"owner": owner, "stream": None, "instruction": None}
    instruction, since = _current_instruction(worker)
    seconds = instructions.seconds_since(since)
    running = instruction and instructions.brief(instruction) | {"seconds": seconds}
    return {"owner": worker.queue.owner, "stream": worker.queue.name, "instruction": running}


def _current_instruction(worker: ThreadWorker) -> tuple[Node | None, float]:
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
    while frame is not None and len(stack) < _MAX_STACK_DEPTH:
        code = frame.f_code
        stack.append({"file": code.co_filename, "line": frame.f_lineno, "function": code.co_name})
        frame = frame.f_back
    return stack[::-1]


def _stream(queue: RunQueue, workers: list[ThreadWorker], coroutines: int) -> Record:
    now, launcher = monotonic(), workers[0].launcher
    finished = queue.busy_seconds  # first, so that work which ends meanwhile is not counted twice
    busy_since = [since for since in [worker.busy_since for worker in workers] if since]
    return {
        "id": queue.number,
        "name": queue.name,
        "device": "cpu" if launcher is None else launcher.gpu.name,
        "owner": queue.owner,
        "made_at": locate(queue.callsite),
        "tids": [worker.thread.native_id for worker in workers if worker.thread is not None],
        "pending": queue.pending,
        "running": sum(worker.current is not None for worker in workers) + coroutines,
        "ready": queue.ready,
        "completed": queue.completed,
        "busy_seconds": finished + sum(now - since for since in busy_since),
    }
