"""Admission to a queue, and the instructions that serve it.

While there is work, a dispatcher has a task pending, and each task issues the next before it ends.
So drains, resets and exit find waiting calls as they find any other work, while a long queue takes
one place in the session's.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, Generic

from aioflow._platform import running_loop
from aioflow.runtime import (
    NEW,
    USER,
    ClosedError,
    DeadlockError,
    InstructionCancelled,
    Node,
    Overloaded,
    after_unlock,
    caller_queue,
    change,
    coroutine_queue,
    current_node,
    detach,
    is_closed,
    issue,
    locked,
    on_end,
    on_wait,
    prepare,
    release_if_stalled,
    run_as_task,
    scheduler,
    state,
    unretired,
)
from aioflow.serving.core.calls import Call, end, fail
from aioflow.serving.core.queue import C, CallQueue, most_that_fit
from aioflow.serving.core.service import Address, Service


class Dispatcher(Generic[C]):
    """One queue and its tasks. Guarded by the session's lock, unless a method says otherwise."""

    unit: str  # what one task runs, for names and messages

    def __init__(self, service: Service, address: Address) -> None:
        self.service, self.address, self.loop = service, address, address[1]
        settings = service.settings
        has_priorities = settings.priority is not None
        self.queue: CallQueue[C] = CallQueue(settings.max_size, has_priorities=has_priorities)
        self.tasks: list[Task] = []

    def schedule(self, after: Task | None = None) -> None:
        """Add a task if there is work for one. `start_tasks` must follow."""
        raise NotImplementedError

    async def serve(self, task: Task) -> None:
        """A task's work. Not under the lock."""
        raise NotImplementedError

    def cancel(self, error: BaseException | None = None) -> None:
        """Fail the calls that are here now, but none that come later."""
        raise NotImplementedError

    def clean_up(self, task: Task) -> None:
        """Deal with the calls of a task that was cut short or never ran. Not under the lock."""
        raise NotImplementedError

    def load(self) -> tuple[int, int, int]:
        """How many calls are queued, running and paused. Needs no lock."""
        raise NotImplementedError

    def stop_if_unwanted(self, task: Task) -> None:
        """Cancel the user's function if nobody is left to want its outcome. Needs no lock."""
        raise NotImplementedError

    def hurry(self, task: Task) -> None:
        """A drain, a reset or the exit has begun to wait for `task`."""

    def disown(self) -> None:
        """This is a forked child, and the calls are its parent's."""

    def is_idle(self) -> bool:
        return not self.tasks and not self.queue

    def admit(self, call: C, free: int = 0) -> None:
        """Queue `call`, or raise. `free` calls are about to go, so do not count as waiting."""
        service, queue = self.service, self.queue
        if (caller := current_node()) is not None or state.closed:
            self._refuse_if_hopeless(unretired(caller))
        for task in self.tasks:
            if task.node.cancelling:
                task.cancel_calls()  # those before this one, if the task has yet to notice
        limit = service.settings.max_queue
        if limit is not None and len(queue) >= limit + free:
            service.counters.refused += 1
            full = f"{service.name} has {limit:,} requests waiting, which is its max_queue"
            if call.priority >= (shed := queue.least_urgent).priority:
                raise Overloaded(f"{full}; try again later")
            service.counters.shed += 1
            queue.discard(shed)
            self.refuse([shed], Overloaded(f"{full}, and shed this one for a more urgent one"))
        call.root = scheduler.issued
        if not self.tasks:
            service.dispatchers[self.address] = self
        queue.add(call)
        service.counters.requests += 1

    def refuse(self, calls: Sequence[Call], error: BaseException | None) -> None:
        """End calls that have been taken out of the queue, once the lock is released."""
        if calls:
            after_unlock(partial(_fail_and_end, calls, error or self.cancellation()))

    def cancellation(self) -> InstructionCancelled:
        return InstructionCancelled(f"the {self.unit} of {self.service.name} was cancelled")

    def aged_before(self) -> float:
        return monotonic() - self.service.settings.promote_after

    def affordable(self, running: list[Any], waiting: list[Any]) -> tuple[int, bool]:
        """How many `waiting` items fit beside those `running`, and whether the budget is spent.

        The first goes alone if need be, and it raises if `cost` does for that one. It calls the
        user's function, so is not under the lock.
        """
        service, settings = self.service, self.service.settings
        cost, budget, spent = settings.cost, settings.max_cost, 0.0
        assert cost is not None and budget is not None

        def fits(count: int) -> bool:
            nonlocal spent
            try:
                spent = service.number("cost", cost(settings.padded(running + waiting[:count])))
            except Exception:
                return False  # the item at fault raises below, once it is the first
            return spent <= budget

        if count := most_that_fit(len(waiting), fits):
            return count, count < len(waiting) or spent == budget
        service.number("cost", cost(waiting[:1]))
        return 0 if running else 1, True

    def reject(self, call: C, error: Exception) -> None:
        """Fail a call whose cost cannot be found."""
        if call in self.queue:
            self.queue.discard(call)
            self.service.counters.failed += 1
            self.refuse([call], error)

    def settings_changed(self) -> None:
        self.queue.resize(self.service.settings.max_size)
        self.reschedule()

    def reschedule(self) -> None:
        """`schedule` and start, for a caller that may be a finalizer."""
        self.schedule()
        if self.loop is None:
            self.start_tasks()  # under the lock, so that a drain which follows is sure to see it
        elif not all(task.started for task in self.tasks):
            after_unlock(self.start_tasks)
        self._forget_if_idle()

    def start_tasks(self) -> None:
        """Repeatable. Not under the lock if the function runs on its callers' loop."""
        for task in tuple(self.tasks):
            task.start()

    def retire(self, task: Task) -> None:
        if task in self.tasks:
            if task.node.cancelling:
                task.cancel_calls()
            self.tasks.remove(task)
            self.schedule(task)
            self._forget_if_idle()

    def issue(self, node: Node) -> None:
        issue(node)

    def _forget_if_idle(self) -> None:
        if self.is_idle() and self.service.dispatchers.get(self.address) is self:
            del self.service.dispatchers[self.address]

    def _refuse_if_hopeless(self, caller: Node | None) -> None:
        name = self.service.name
        if caller is None and is_closed():
            raise ClosedError(f"{name} was called after the session closed at exit")
        while caller is not None:
            if any(caller is task.node for task in self.tasks):
                raise DeadlockError(
                    f"{name} calls itself, but its next {self.unit} waits for this one; "
                    f"call {name}.__wrapped__ with a list instead"
                )
            caller = caller.parent


class Task:
    """The instruction that runs one batch or step. Guarded by the session's lock."""

    def __init__(self, dispatcher: Dispatcher[Any], root: int) -> None:
        """With a `root`, whoever waits for the instruction of that number waits for this too."""
        self.dispatcher = dispatcher
        # The next two are written by the task alone; others only look.
        self.calls: dict[Any, None] = {}  # taken, and with no outcome yet
        self.finished: list[Call] = []  # with an outcome that their callers have yet to be told
        self.stop: Callable[[], object] | None = None  # cancels the user's function while it runs
        self.started = self.hurried = False
        self._cancelled = self._completed = False
        name, origin = f"{dispatcher.unit} of {dispatcher.service.name}", dispatcher.service.origin
        queue = coroutine_queue if dispatcher.loop is None else caller_queue
        new = prepare(USER, name, self._run, (), (), (), queue, origin)
        # It is no one caller's: it has nothing of the one that happened to come first.
        self.node = detach(new, Context(), root)

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled or self.node.cancelling

    def start(self, *, was_sent: bool = False) -> None:
        """Issue it, on its loop if it has one. Repeatable."""
        dispatcher, loop = self.dispatcher, self.dispatcher.loop
        # No call comes between this test and the assignment, so no other thread can.
        if (self.started and not was_sent) or self not in dispatcher.tasks:
            return
        try:
            self.started = True
            on_wait(self.node, self._hurry)
            if loop is None:
                on_end(self.node, self.end)
                dispatcher.issue(self.node)
            elif loop is running_loop():
                run_as_task(self.node, self.end)
            elif loop.is_closed():
                self.end()
            else:
                loop.call_soon_threadsafe(partial(self.start, was_sent=True), context=Context())
        except BaseException as error:
            if self.node.state == NEW:
                change(self.cancel_calls, error if isinstance(error, Exception) else None)
                self.end()
            if not isinstance(error, Exception):
                raise

    def cancel_calls(self, error: BaseException | None = None) -> None:
        """Fail the dispatcher's calls, once: any that come later are for the next task."""
        tasks = self.dispatcher.tasks
        if not self._cancelled and self in tasks:
            self.dispatcher.cancel(error)
            for other in tasks:
                other._cancelled = other.is_cancelled  # noqa: SLF001
        self._cancelled = True

    def tell_callers(self) -> None:
        """Not under the lock."""
        if finished := self.finished:
            self.finished = []
            end(finished, self.dispatcher.loop)

    def end(self) -> None:
        """The instruction is done, whether or not it ever ran. Not under the lock.

        The last callers are told only now, so that they find nothing of their work left.
        """
        if self in self.dispatcher.tasks:
            if not self._completed:
                change(self.cancel_calls)
                self.dispatcher.clean_up(self)
            self._pass_on()
        self.tell_callers()

    async def _run(self) -> None:
        try:
            await self.dispatcher.serve(self)
        except BaseException:
            change(self.cancel_calls)
            raise
        self._completed = True
        self._pass_on()

    def _pass_on(self) -> None:
        locked(self.dispatcher.retire, self)
        if self.dispatcher.tasks:
            self.dispatcher.start_tasks()

    def _hurry(self, blocks: bool) -> None:
        self.hurried = True
        self.dispatcher.hurry(self)
        if self.dispatcher.loop is not None:
            release_if_stalled(self.node, blocks)


def is_interruption(error: BaseException, dispatcher: Dispatcher[Any]) -> bool:
    """Whether `error` ends the task, rather than being the user's function's failure."""
    # On the callers' loop it is a Ctrl-C, which must reach whoever runs that loop.
    if isinstance(error, KeyboardInterrupt):
        return dispatcher.loop is not None
    return isinstance(error, (asyncio.CancelledError, GeneratorExit))


def _fail_and_end(calls: Sequence[Call], error: BaseException) -> None:
    fail(calls, error)
    end(calls)
