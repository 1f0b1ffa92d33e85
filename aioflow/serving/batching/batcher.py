"""`@af.batched` at run time: forming a batch, running it, and dealing out its results."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

from aioflow._platform import drop_our_frames
from aioflow.runtime import (
    PLAIN,
    IndirectWait,
    Node,
    add_note,
    after_unlock,
    blocking_section,
    change,
    current_node,
    locked,
)
from aioflow.serving.batching import results
from aioflow.serving.batching.retry import Bisection
from aioflow.serving.core.calls import Call, copy_exception, fail, tensors_in, wake, wake_threadsafe
from aioflow.serving.core.dispatcher import Dispatcher, Task, is_interruption
from aioflow.serving.core.invoke import attempt
from aioflow.serving.core.service import Address, Service

_LONGEST_TIMER = 3600.0


class BatchCall(Call):
    __slots__ = ("value",)

    value: Any
    waiter: asyncio.Future[None]  # done early only if the caller has left


class Batcher(Service):
    """The service of a batched function."""

    dispatchers: dict[Address, BatchDispatcher]  # type: ignore[assignment]
    may_yield_steps = True  # until its first batch of several is checked by `looks_like_steps`

    def wrapper(self, *, is_method: bool) -> Callable[..., Any]:
        request = self._request

        async def function(item: Any, /) -> Any:
            return await request((), item)

        async def method(self: Any, item: Any, /) -> Any:
            return await request((self,), item)

        return method if is_method else function

    async def _request(self, owner: tuple[Any, ...], item: Any) -> Any:
        # Wait before queueing, so that a slow or failed tensor affects only its own caller.
        if type(item) not in PLAIN:
            for tensor in tensors_in(item):
                await tensor.ready()
        call = BatchCall(owner, item)
        address = self.classify(call)
        waiter = call.waiter = asyncio.get_running_loop().create_future()
        try:
            if (dispatcher := locked(self._join, address, call)) is not None:
                dispatcher.start_tasks()
            if current_node() is None:
                await waiter
            else:
                with IndirectWait(partial(self._serving, address, call), partial(wake, [waiter])):
                    await waiter
        except BaseException as error:
            self._leave(address, call, error)
            raise
        if call.error is not None:
            call.raise_if_failed()
        return call.value

    def _join(self, address: Address, call: BatchCall) -> BatchDispatcher | None:
        """Returns the dispatcher if it has a task to start."""
        dispatcher = self.dispatchers.get(address) or BatchDispatcher(self, address)
        return dispatcher if dispatcher.join(call) else None

    def _serving(self, address: Address, call: BatchCall) -> list[Node]:
        dispatcher = self.dispatchers.get(address)
        return [] if dispatcher is None else dispatcher.serving(call)

    def _leave(self, address: Address, call: BatchCall, why: BaseException) -> None:
        def leave() -> None:
            if (dispatcher := self.dispatchers.get(address)) is not None:
                dispatcher.leave(call)
            self.counters.cancelled += isinstance(why, asyncio.CancelledError)

        change(leave)
        if (dispatcher := self.dispatchers.get(address)) is None:
            return
        if isinstance(why, asyncio.CancelledError):
            for task in tuple(dispatcher.tasks):
                if call in task.calls:
                    dispatcher.stop_if_unwanted(task)
        elif not isinstance(why, GeneratorExit):
            change(dispatcher.reschedule)  # Ctrl-C may have come in the middle of joining


class BatchDispatcher(Dispatcher[BatchCall]):
    """Has up to `concurrency` tasks, of which at most one is still waiting for its batch."""

    unit = "batch"
    service: Batcher

    def __init__(self, service: Batcher, address: Address) -> None:
        super().__init__(service, address)
        self._forming: Task | None = None  # the task that is waiting for its batch
        self._wakeup: asyncio.Future[None] | None = None  # what that task sleeps on
        self._cost_unchecked: dict[Hashable, None] = {}  # keys to check against `max_cost`
        self._parts: dict[Task, list[BatchCall]] = {}  # each one's attempt now; needs no lock

    def join(self, call: BatchCall) -> bool:
        """Queue `call`; returns whether that added a task, which the caller must start."""
        self.admit(call)
        if self.service.settings.cost is not None:
            self._cost_unchecked[call.key] = None
        if self._forming is None:
            self.schedule()
            return self._forming is not None
        if self._wakeup is not None and (self.queue.has_full_batch or self._cost_unchecked):
            self._wake()
        return False

    def leave(self, call: BatchCall) -> None:
        self.queue.discard(call)
        if not self.queue:
            self._wake()

    def serving(self, call: BatchCall) -> list[Node]:
        """The task that `call` is waiting for."""
        holding = [task for task in self.tasks if call in task.calls]
        tasks = holding or ([self._forming] if self._forming else self.tasks[:1])
        return [task.node for task in tasks]

    def schedule(self, after: Task | None = None) -> None:
        if after is self._forming:
            self._forming = None
        has_room = len(self.tasks) < self.service.settings.concurrency
        if self._forming is None and has_room and self.queue:
            earlier = after or (self.tasks[-1] if self.tasks else None)
            root = 0 if earlier is None else max(self.queue.oldest.root, earlier.node.root)
            task = Task(self, root)
            self.tasks, self._forming = [*self.tasks, task], task

    def cancel(self, error: BaseException | None = None) -> None:
        self.refuse(self.queue.take_all(), error)

    def clean_up(self, task: Task) -> None:
        _fail_the_rest(task, self.cancellation())

    def load(self) -> tuple[int, int, int]:
        return len(self.queue), sum(len(task.calls) for task in tuple(self.tasks)), 0

    def stop_if_unwanted(self, task: Task) -> None:
        stop, part = task.stop, self._parts.get(task)
        if stop is not None and part and all(call.waiter.done() for call in reversed(part)):
            stop()

    def hurry(self, task: Task) -> None:
        self._wake()

    def settings_changed(self) -> None:
        if self.service.settings.cost is not None:
            self._cost_unchecked = dict.fromkeys(self.queue.keys)
        super().settings_changed()
        self._wake()

    async def serve(self, task: Task) -> None:
        if batch := await self._form(task):
            if self._forming is not None:
                self.start_tasks()
            try:
                await self._answer(task, batch)
            except BaseException as error:  # such as SystemExit, which no item is to blame for
                if is_interruption(error, self):
                    raise
                _fail_the_rest(task, error)
            finally:
                self._parts.pop(task, None)
            if task.calls:  # those that it skipped, since they left or it was cancelled
                self.clean_up(task)

    def _wake(self) -> None:
        if self._wakeup is not None:
            after_unlock(partial(wake_threadsafe, [self._wakeup]))
            self._wakeup = None

    async def _form(self, task: Task) -> list[BatchCall]:
        """The next batch, once it is due; empty if all its callers have left."""
        while True:
            calls, seconds, wakeup = locked(self._poll, task)
            if wakeup is None:
                if task.calls or not calls:
                    return calls
                if batch := self._take_affordable(task, calls, is_due=not seconds):
                    return batch
                continue
            # uvloop rounds to the nearest millisecond, so a shorter timer would spin.
            delay = math.ceil(min(seconds, _LONGEST_TIMER) * 1000) / 1000
            timer = wakeup.get_loop().call_later(delay, wake, [wakeup])
            try:
                await wakeup
            finally:
                timer.cancel()

    def _poll(self, task: Task) -> tuple[list[BatchCall], float, asyncio.Future[None] | None]:
        """Returns candidates for a batch, the seconds left of `max_wait` (0 if a batch is due),
        and a future to sleep on if there is nothing to do yet."""
        self._wakeup, queue, settings = None, self.queue, self.service.settings
        if not queue or task.is_cancelled:
            return [], 0, None
        left = queue.oldest.arrived + settings.max_wait - monotonic()
        overdue = left <= 0 or task.hurried
        if overdue or queue.has_full_batch:
            calls = queue.next_batch(self.aged_before(), full_only=not overdue)
            return calls if settings.cost is not None else self._take(task, calls), 0, None
        while self._cost_unchecked:
            del self._cost_unchecked[key := next(iter(self._cost_unchecked))]
            if calls := queue.group(key):
                return calls, left, None
        self._wakeup = asyncio.get_running_loop().create_future()
        return [], left, self._wakeup

    def _take_affordable(
        self, task: Task, calls: list[BatchCall], *, is_due: bool
    ) -> list[BatchCall]:
        """Take as many of `calls` as fit `max_cost`, if the batch is due or the budget is spent."""
        try:
            count, is_spent = self.affordable([], [call.item for call in calls])
        except Exception as error:
            locked(self._cost_unchecked.setdefault, calls[0].key)
            locked(self.reject, calls[0], error)
            return []
        if not (is_due or is_spent):
            return []

        def take() -> list[BatchCall]:
            self._cost_unchecked[calls[0].key] = None
            unchanged = all(call in self.queue for call in calls[:count])
            return self._take(task, calls[:count]) if unchanged else []

        return locked(take)

    def _take(self, task: Task, batch: list[BatchCall]) -> list[BatchCall]:
        task.calls = dict.fromkeys(batch)
        task.node.batch_size = len(batch)
        self.queue.take(batch)
        self.service.counters.note_dequeued(batch)
        self.service.counters.note_batch(len(batch))
        self._forming = None
        if self._cost_unchecked and not self.queue:
            self._cost_unchecked.clear()
        if self.service.settings.concurrency > 1:
            self.schedule()
        return batch

    async def _answer(self, task: Task, batch: list[BatchCall]) -> None:
        """Give each call a value or an error. The task delivers the last of them as it ends."""
        service, settings, began = self.service, self.service.settings, monotonic()
        finish = partial(results.finished, settings.stream)
        run: Callable[..., Any] = _run if self.loop is None else _run_async
        if self.loop is None and settings.stream is None and settings.concurrency > 1:
            run = _run_as_blocking
        search, attempts, failed = Bisection(batch), 0, 0
        while search and not task.is_cancelled:
            part = self._parts[task] = [call for call in search.pop() if not call.waiter.done()]
            if not part:
                continue
            task.tell_callers()
            attempts += 1
            items = settings.padded([call.item for call in part])
            size = len(items)  # the function may change its list
            try:
                function = partial(run, service.function, *part[0].owner, items)
                returned = await attempt(task, function, finish, len(part))
            except Exception as error:
                drop_our_frames(error)
                if settings.retry and not search.failed(part):
                    continue
                untried = _give_up(search, error) if search.is_outage else []
                fail(part, error)
                part = part + untried
            else:
                search.succeeded()
                self._assign_results(returned, size, part)
            if part[0].error is not None:
                failed += sum(not call.waiter.done() for call in part)
            task.finished += part
            if len(part) == len(task.calls):
                task.calls = {}
            else:
                answered = set(part)
                task.calls = {call: None for call in task.calls if call not in answered}
        locked(service.counters.note_run, monotonic() - began, max(attempts - 1, 0), failed, 0)

    def _assign_results(self, returned: Any, size: int, part: list[BatchCall]) -> None:
        service = self.service
        try:
            values = results.split(service.name, returned, size)
            if service.may_yield_steps and size > 1:
                service.may_yield_steps = False
                if results.looks_like_steps(returned, size):
                    results.warn_of_steps(service.name, service.origin)
        except Exception as error:
            fail(part, error)  # not retried: single items might hide that the function is wrong
        else:
            for call, value in zip(part, values, strict=False):  # extra values are for padding
                call.value = value


def _run(function: Callable[..., Any], *args: Any) -> Any:
    return results.captured(function(*args))


def _run_as_blocking(function: Callable[..., Any], *args: Any) -> Any:
    """Run it without counting against the pool's cores, so that more batches can wait for I/O."""
    with blocking_section():
        return _run(function, *args)


async def _run_async(function: Callable[..., Any], *args: Any) -> Any:
    return results.captured(await function(*args))


def _fail_the_rest(task: Task, error: BaseException) -> None:
    calls, task.calls = list(task.calls), {}
    fail(calls, error)
    task.finished += calls


def _give_up(search: Bisection[BatchCall], error: Exception) -> list[BatchCall]:
    untried, shared = search.pop_all(), copy_exception(error)
    BaseException.with_traceback(shared, error.__traceback__)
    tried = f"{search.failures} others of its batch each failed alone"
    add_note(shared, f"This item was not run alone: {tried}, so the function seems to be down.")
    fail(untried, shared)
    return untried
