"""`@af.streaming` at run time: requests take slots, are stepped together, and give them back.

One task runs one step. Before and after it, the task releases the requests that are over: it calls
`on_leave`, frees their slots, and only then tells their callers.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from aioflow.runtime import (
    USER,
    AioflowError,
    ForkError,
    Instruction,
    Node,
    after_unlock,
    change,
    choose_queue,
    hooks,
    is_closed,
    issue_unthrottled,
    locked,
    prepare,
    shield,
)
from aioflow.serving.core.calls import copy_exception, fail, notify, tensors_in
from aioflow.serving.core.dispatcher import Dispatcher, Task, is_interruption
from aioflow.serving.core.invoke import attempt
from aioflow.serving.core.service import Address, Definition, Service, living
from aioflow.serving.core.settings import Settings
from aioflow.serving.core.signatures import accepts
from aioflow.serving.streams.on_leave import call_on_leave, run_detached
from aioflow.serving.streams.reader import Reader, Source, wrap_control_flow
from aioflow.serving.streams.request import Output, Request


class StreamCall(Source):
    __slots__ = ("dispatcher", "has_left", "is_over", "output", "request", "service", "was_stepped")

    request: Request[Any]  # while it has a slot

    def __init__(self, service: Streamer, owner: tuple[Any, ...], item: Any) -> None:
        super().__init__(service.name, owner, item)
        self.service = service
        self.dispatcher: StepDispatcher | None = None
        self.output = Output()
        self.is_over = False  # it will be in no further step
        self.has_left = False  # its reader has gone
        self.was_stepped = False  # and so is owed a call of `on_leave`

    async def open(self) -> None:
        # Wait before queueing, so that a slow or failed tensor affects only its own caller.
        for tensor in tensors_in(self.item):
            await tensor.ready()
        if not self.has_left:
            self.service.join(self)

    def request_more(self) -> None:
        if len(self.values) == self.service.settings.max_buffer - 1 and self.dispatcher is not None:
            change(self.dispatcher.reschedule)

    def leave(self) -> None:
        self.has_left = True
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        if self.dispatcher is not None and not self.ended and not is_closed():
            change(self.dispatcher.leave, self)

    def producers(self) -> list[Node]:
        return [] if self.dispatcher is None else [task.node for task in self.dispatcher.tasks]


class Streamer(Service):
    """The service of a streaming function."""

    dispatchers: dict[Address, StepDispatcher]  # type: ignore[assignment]

    def __init__(self, definition: Definition, settings: Settings) -> None:
        on_leave = settings.on_leave
        self.on_leave_takes_self = on_leave is not None and not accepts(on_leave, 1)
        if self.on_leave_takes_self and not (definition.is_method and accepts(on_leave, 2)):
            raise TypeError(
                f"streaming: on_leave must take one request, after `self` if {definition.name} "
                "is a method"
            )
        self.is_async = definition.is_async
        super().__init__(definition, settings)

    def wrapper(self, *, is_method: bool) -> Callable[..., Any]:
        service = self

        def function(item: Any, /) -> Reader[Any]:
            return Reader(StreamCall(service, (), item))

        def method(self: Any, item: Any, /) -> Reader[Any]:
            return Reader(StreamCall(service, (self,), item))

        return method if is_method else function

    def join(self, call: StreamCall) -> None:
        address = self.classify(call)
        if self.runs_on_callers_loop:
            for other in list(self.dispatchers.values()):
                if other.loop is not None and other.loop.is_closed():
                    other.abandon()  # to free its slots
        locked(self._join, address, call).start_tasks()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"paused": self._load()[2], "emitted": self.counters.emitted}

    def _join(self, address: Address, call: StreamCall) -> StepDispatcher:
        dispatcher = self.dispatchers.get(address) or StepDispatcher(self, address)
        call.dispatcher = dispatcher
        dispatcher.admit(call, dispatcher.vacancies())
        dispatcher.schedule()
        return dispatcher


class StepDispatcher(Dispatcher[StreamCall]):
    """Has one task, or none while every request is waiting for its reader or for a slot.

    Its tasks are shielded, since `on_leave` must run. A reset or an exit cancels through a hook.
    """

    unit = "step"
    service: Streamer

    def __init__(self, service: Streamer, address: Address) -> None:
        super().__init__(service, address)
        self.active: dict[StreamCall, None] = {}  # those that hold a slot, oldest first
        self._root = 0  # the last task's `Node.root`, by which drains find it; 0 at first
        self._too_costly: StreamCall | None = None  # over `max_cost` until a slot is freed

    def vacancies(self) -> int:
        """How many queued calls the next step will find a slot for."""
        if self._too_costly in self.queue:
            return 0
        held = sum(not call.is_over for each in self._peers() for call in each.active)
        return max(self.service.settings.max_size - held, 0)

    def leave(self, call: StreamCall) -> None:
        if call in self.queue or (call in self.active and not call.is_over):
            self.service.counters.cancelled += 1
        self.queue.discard(call)
        call.is_over = True
        self.reschedule()

    def schedule(self, after: Task | None = None) -> None:
        if after is not None:
            self._root = after.node.root
        if self.tasks:
            return
        limit = self.service.settings.max_buffer
        roots = [call.root for call in self.active if call.is_over or len(call.values) < limit]
        if roots or (self.queue and self._joiners()):
            if self.queue:
                roots.append(self.queue.oldest.root)
            task = Task(self, self._root and max(self._root, min(roots)))
            shield(task.node)
            self.tasks = [task]

    def cancel(self, error: BaseException | None = None) -> None:
        self.refuse(self.queue.take_all(), error)
        for call in self.active:
            if not call.is_over:
                fail([call], self.cancellation() if error is None else copy_exception(error))
                call.is_over = True

    def cancel_now(self) -> None:
        self.cancel()
        for task in self.tasks:
            if self.loop is None:
                after_unlock(partial(self.stop_if_unwanted, task))
            else:
                after_unlock(partial(_call_on, self.loop, partial(self.stop_if_unwanted, task)))
        self.reschedule()

    def abandon(self) -> None:
        """End every call here and now, as the callers' loop will not run again. No lock is held."""
        change(self.cancel)
        locked(self.schedule)
        while tasks := tuple(self.tasks):
            tasks[0].end()

    def clean_up(self, task: Task) -> None:
        self._release_here(task, locked(self._over))

    def load(self) -> tuple[int, int, int]:
        active, limit = list(self.active), self.service.settings.max_buffer
        return len(self.queue), len(active), sum(len(call.values) >= limit for call in active)

    def stop_if_unwanted(self, task: Task) -> None:
        """Callers that leave do not cut a step short: shared state might be half changed."""
        stop, calls = task.stop, list(task.calls)
        cancelled = any(call.error is not None for call in calls)
        if stop is not None and cancelled and all(call.is_over for call in calls):
            stop()

    def disown(self) -> None:
        for call in (*self.queue.take_all(), *self.active):
            error = ForkError(f"this stream of {call.name} began before the process was forked")
            call.dispatcher, call.error, call.ended = None, (error, None), True

    def is_idle(self) -> bool:
        return super().is_idle() and not self.active

    def settings_changed(self) -> None:
        self._too_costly = None
        super().settings_changed()

    def issue(self, node: Node) -> None:
        issue_unthrottled(node)  # a reader's finalizer may be the issuer, and must not block

    async def serve(self, task: Task) -> None:
        await self._release(task)
        if self.queue:
            self._fill_slots()
        if calls := locked(self._begin_step, task):
            task.tell_callers()
            await self._step(task, calls)
            await self._release(task)

    def _peers(self) -> list[StepDispatcher]:
        """The dispatchers that share its slots: an async step has one for each callers' loop."""
        if self.loop is None:
            return [self]
        everyone = self.service.dispatchers.values()
        return [each for each in everyone if each.address[0] == self.address[0]]

    def _free_slots(self) -> list[int]:
        """The free slots, lowest first, so that a cache indexed by slot stays compact."""
        held = {call.request.slot for each in self._peers() for call in each.active}
        size = self.service.settings.max_size
        free = (slot for slot in range(size) if slot not in held)
        return list(islice(free, max(size - len(held), 0)))

    def _joiners(self) -> list[StreamCall]:
        """The queued calls that there are slots for."""
        if not self.queue or not (room := len(self._free_slots())):
            return []
        calls = self.queue.next_batch(self.aged_before())[:room]
        return [] if calls[0] is self._too_costly else calls

    def _fill_slots(self) -> None:
        if self.service.settings.cost is None:
            calls = locked(lambda: self._give_slots(self._joiners()))
        elif calls := locked(self._joiners):
            running = locked(lambda: [call.item for call in self.active])
            try:
                count, _ = self.affordable(running, [call.item for call in calls])
            except Exception as error:
                locked(self.reject, calls[0], error)
                return
            self._too_costly = calls[count] if count < len(calls) else None
            calls = locked(self._give_slots, calls[:count])
        notify(calls, self.loop)

    def _give_slots(self, calls: list[StreamCall]) -> list[StreamCall]:
        slots = self._free_slots()
        if calls := [call for call in calls if call in self.queue][: len(slots)]:
            self.queue.take(calls)
            self.service.counters.note_dequeued(calls)
            for call, slot in zip(calls, slots, strict=False):
                call.request, call.started = Request(call.item, slot, call.output), True
                self.active[call] = None
        return calls

    def _begin_step(self, task: Task) -> list[StreamCall]:
        limit = self.service.settings.max_buffer
        calls = [call for call in self.active if not call.is_over and len(call.values) < limit]
        if calls:
            task.calls = dict.fromkeys(calls)
            task.node.batch_size = len(calls)
            self.service.counters.note_batch(len(calls))
        return calls

    async def _step(self, task: Task, calls: list[StreamCall]) -> None:
        began, service = monotonic(), self.service
        step = partial(_step_async if service.is_async else _step, service.function, calls)
        try:
            await attempt(task, step, partial(_wait_for_tensors, calls), len(calls))
        except BaseException as error:
            for call in calls:
                call.output.values.clear()  # they may have been made from stale state
            if is_interruption(error, self):
                raise
            locked(self._fail_step, calls, error, monotonic() - began)
        else:
            locked(self._publish, calls, monotonic() - began)
            notify([call for call in calls if call.values], self.loop)
        finally:
            task.calls = {}

    def _fail_step(self, calls: list[StreamCall], error: BaseException, seconds: float) -> None:
        failed = [call for call in calls if not call.is_over]
        for call in failed:
            call.is_over = True
        fail(failed, wrap_control_flow(self.service.name, error))
        self.service.counters.note_run(seconds, 0, len(failed), 0)

    def _publish(self, calls: list[StreamCall], seconds: float) -> None:
        emitted, failed = 0, dict[int, list[StreamCall]]()
        for call in calls:
            output = call.output
            call.request.steps += call.was_stepped
            if values := output.values:
                output.values = []
                call.values.extend(values)
                emitted += len(values)
            if output.error is not None and not call.is_over:
                failed.setdefault(id(output.error), []).append(call)
            if output.finished or output.error is not None:
                call.is_over = True
        for alike in failed.values():
            error: Any = alike[0].output.error
            fail(alike, wrap_control_flow(self.service.name, error))
        self.service.counters.note_run(seconds, 0, sum(map(len, failed.values())), emitted)

    def _over(self) -> list[StreamCall]:
        return [call for call in self.active if call.is_over]

    async def _release(self, task: Task) -> None:
        """Call `on_leave` where the steps run, for each request that is over."""
        if not (over := locked(self._over)):
            return
        service = self.service
        if service.settings.on_leave is not None and any(call.was_stepped for call in over):
            work = partial(call_on_leave, service, task.node, deque(over))
            if self.loop is None:
                with contextlib.suppress(AioflowError):  # its stream has closed, so do it here
                    queue = choose_queue(service.settings.stream, [], False)
                    name = f"on_leave of {service.name}"
                    new = prepare(USER, name, work, (), (), (), queue, service.origin)
                    shield(new)
                    issue_unthrottled(new)
                    await Instruction(new)
            if (rest := work()) is not None:
                await rest
        locked(self._free, task, over)

    def _release_here(self, task: Task, over: list[StreamCall]) -> None:
        """`_release` on this thread, for a task that was cut short."""
        if (rest := call_on_leave(self.service, task.node, deque(over))) is not None:
            run_detached(rest)
        locked(self._free, task, over)

    def _free(self, task: Task, over: list[StreamCall]) -> None:
        for call in over:
            if self.active.pop(call, True) is None:
                call.values.extend(call.output.values)  # emitted by `on_leave`
                error = call.output.error
                if error is not None and call.error is None and not call.has_left:  # likewise
                    fail([call], wrap_control_flow(call.name, error))
                del call.request
                task.finished.append(call)
        self._too_costly = None
        for peer in self._peers():
            if peer is not self:
                peer.reschedule()


def _step(function: Callable[..., Any], calls: list[StreamCall]) -> Any:
    """Runs where the user's function does. Callers may have left while it waited for a thread."""
    staying = [call for call in calls if not call.is_over]
    if not staying:
        return None
    for call in staying:
        call.was_stepped = True
    return function(*staying[0].owner, [call.request for call in staying])


async def _step_async(function: Callable[..., Any], calls: list[StreamCall]) -> Any:
    """Calls `_step` inside the coroutine: if that never starts, no `on_leave` is owed."""
    started = _step(function, calls)
    return None if started is None else await started


async def _wait_for_tensors(calls: list[StreamCall], returned: Any) -> None:
    """Wait for emitted tensors. One that fails ends its own request, after the earlier values."""
    if isinstance(returned, Instruction):
        await returned
    for call in calls:
        output = call.output
        for index, value in enumerate(output.values):
            try:
                for tensor in tensors_in(value):
                    await tensor.ready()
            except Exception as error:
                del output.values[index:]
                output.error = error


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # it has closed
        loop.call_soon_threadsafe(callback, context=Context())


def _dispatchers() -> list[StepDispatcher]:
    services = [service for service in living() if isinstance(service, Streamer)]
    return [each for service in services for each in list(service.dispatchers.values())]


def _cancel_all() -> None:
    for dispatcher in _dispatchers():
        change(dispatcher.cancel_now)


def _close_all() -> None:
    for dispatcher in _dispatchers():
        if dispatcher.loop is None or dispatcher.loop.is_running():
            change(dispatcher.cancel_now)
        else:
            dispatcher.abandon()


hooks.cancelled.append(_cancel_all)
hooks.close_background.append(_close_all)
