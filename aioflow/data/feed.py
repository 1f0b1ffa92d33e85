"""One pass over a dataset: a short window of batches, filled ahead and handed over in order.

The batches, not the instructions, record what is done. So a reset may cancel every instruction:
the consumer issues new ones when it next asks, and they go on from there.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from aioflow._platform import never_free
from aioflow.data import crew
from aioflow.data.batch import NOTHING, Batch, Ending, Plan
from aioflow.data.crew import Crew
from aioflow.data.errors import Interrupted
from aioflow.data.order import Cursor
from aioflow.data.posts import Job, Leaver, Post
from aioflow.data.readers import Reader
from aioflow.data.recipe import Stop
from aioflow.data.standby import Standby
from aioflow.runtime import (
    ClosedError,
    ForkError,
    Node,
    current_node,
    detached_context,
    get_options,
    hooks,
    locate,
)

NOT_YET = object()
END = object()

OnError = Callable[[int, Any], object]

_living: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()


class Feed:
    """Consumers take turns under a lock. Workers and finalizers take none."""

    def __init__(
        self,
        plan: Plan,
        cursor: Cursor,
        workers: Crew,
        new_reader: Callable[[Feed], Reader],
        *,
        prefetch: int,
        inline: bool,
        on_error: OnError | None,
        keep_crew: Callable[[Crew], object] | None,
    ) -> None:
        """If `inline`, the consumer does the work. `keep_crew` is given it after a whole epoch."""
        self.plan = plan
        self.cursor = cursor
        self.inline = inline
        self.context = detached_context()
        self.closed = False
        self.leaving: list[Leaver] = []  # the threads that `close` has told to end
        self.waiters: list[Callable[[], object]] = []  # each is called once, at the next change
        self.waited_seconds = 0.0
        self.added = 0
        self._crew = workers
        self._standby = Standby(len(workers.posts) if workers.processes else get_options().cores)
        self._prefetch = prefetch
        self._on_error = on_error
        self._keep_crew = keep_crew
        self._taking = threading.RLock()
        self._window: list[Batch | Ending] = []
        self._loading: dict[int, tuple[Node | None, Batch]] = {}  # each set by its worker
        self._taken = self._allowed = 0
        self._paused = False
        self._error: BaseException | None = None  # one that belongs to no batch
        self._reader: Reader | None = new_reader(self)
        _living[id(self)] = self

    # The consumer's side.

    def start(self) -> None:
        with self._taking:
            self._allow(self._prefetch)

    def take(self) -> Any:
        """The next batch, `NOT_YET` or `END`. A failure is raised once, and ends the pass."""
        with self._taking:
            try:
                while (value := self._take()) is NOTHING:
                    pass
            except (Exception, SystemExit):
                self.close()
                raise
            return value

    def needs(self) -> list[Node]:
        """The instructions that the next batch is waiting for."""
        if window := self._window[:1]:
            loading = list(self._loading.values())
            return [node for node, batch in loading if node is not None and batch is window[0]]
        return [] if (reader := self._reader) is None else reader.instructions()

    def _take(self) -> Any:
        head = self._head()
        if head is None and self._error is None and not self.closed:
            self._allow(self._taken + max(self._prefetch, 1))
            head = self._head()
        if head is None:
            error, self._error = self._error, None
            if error is not None:
                raise error
            return END if self.closed else NOT_YET
        if head.error is not None:
            try:
                raise head.error
            finally:
                self.close()
        if isinstance(head, Ending):
            self.cursor.finished = True
            self.close()
            return END
        while head.skipped:
            index, error = head.skipped.pop(0)
            self.cursor.skipped += 1
            if self._on_error is not None:
                self._on_error(index, error)
        if self._error is None:
            self._allow(self._taken + 1 + self._prefetch)
        # No call from here on, so Ctrl-C cannot count a batch that it keeps from the caller.
        value, head.value = head.value, NOTHING
        del self._window[:1]
        self._taken += 1
        self.cursor.position = head.end
        return value

    def _head(self) -> Batch | Ending | None:
        for head in self._window[:1]:
            if not self.closed and (isinstance(head, Ending) or head.ready):
                return head
        return None

    def _allow(self, batches: int) -> None:
        self._paused = False
        self._allowed = max(self._allowed, batches)
        if (reader := self._reader) is not None:
            reader.advance()
        self.staff_workers()

    # The reader's and the workers' side.

    def has_room(self) -> bool:
        return self.added < self._allowed and not self.closed

    def add(self, new: Batch | Ending) -> None:
        if not self.closed:
            self._window += [new]  # no call, so Ctrl-C cannot come between the two
            self.added += 1
        if isinstance(new, Ending):
            self._ring()

    def staff_workers(self) -> None:
        """An idle one for each row, and every busy one: any of those may be about to return."""
        rows = wanted = sum(len(batch.unclaimed) for batch in self._batches())
        for number, post in enumerate(self._crew.posts if rows else ()):
            idle = not post.busy
            if wanted or not idle:
                wanted -= idle
                self.staff(post, f"load {self.plan.name}", partial(self._work, number))

    def staff(self, post: Post, name: str, job: Job) -> None:
        if self.inline:
            self.context.copy().run(job, lambda: self.closed)
        elif not self._paused:
            post.staff(name, job, self.context, self._disturbed)
            if self._paused:  # meanwhile, and that may have missed it
                post.pause()

    def _work(self, number: int, stop: Stop) -> None:
        def has_work() -> bool:
            return not stop() and self._oldest_unclaimed() is not None

        try:
            may_claim = self._standby.turnstile(number, has_work)
            source = self._crew.source(number, stop)
            while not stop() and (batch := self._oldest_unclaimed()) is not None:
                self._loading[number] = current_node(), batch
                batch.work(source, stop, may_claim)
                if batch.ready:
                    self._ring()
        except Interrupted:
            self._ring()
        except KeyboardInterrupt:  # in the consumer itself; the rows that it held are lost
            self.close()
            raise
        except BaseException as error:
            self._disturbed(error)
        finally:
            self._loading.pop(number, None)

    def _batches(self) -> list[Batch]:
        return [each for each in self._window[:] if isinstance(each, Batch)]

    def _oldest_unclaimed(self) -> Batch | None:
        for batch in self._batches():
            if batch.unclaimed:
                return batch
        return None

    def _disturbed(self, error: BaseException | None) -> None:
        if error is not None and self._error is None and not self.closed:
            self._error = error
        self._ring()

    def _ring(self) -> None:
        while self.waiters:
            try:
                self.waiters.pop()()
            except IndexError:
                return

    # The session's side, and the end.

    def pause(self) -> None:
        """Until the consumer next asks."""
        self._paused = True
        if (reader := self._reader) is not None:
            reader.pause()
        self._crew.pause()
        self._ring()

    def close(self, reason: BaseException | None = None) -> None:
        """It does not wait. Whoever asks for a batch next gets `reason`, or else the end."""
        if _living.pop(id(self), None) is None:
            return
        self._error = reason
        self.closed = self._paused = True
        for batch in self._batches():
            batch.release()
        self._window.clear()
        self._standby.dismissed.set()
        reader, self._reader = self._reader, None
        if reader is not None:
            self.leaving += reader.close()
        if self._keep_crew is not None and self.cursor.finished:
            self._keep_crew(self._crew)
        else:
            self.leaving += self._crew.close()
        self._ring()

    def disown(self) -> None:
        """In a forked child."""
        self._taking = threading.RLock()
        self.closed = self._paused = True
        self._error = ForkError("this loop over a Loader stayed with the parent; start a new one")

    def describe(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "name": plan.name,
            "epoch": plan.key.epoch,
            "batches": self._taken,
            "ready": sum(batch.ready for batch in self._batches()),
            "waited_seconds": self.waited_seconds,
            "skipped": self.cursor.skipped,
            "workers": 0 if self.inline else len(self._crew.posts),
            "processes": len(self._crew.pids()),
            "made_at": locate(plan.origin),
        }


def _alive(registry: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    """Safe while other threads change it."""
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]


def _pause_all() -> None:
    for each in (*_alive(_living), *_alive(crew.living)):
        each.pause()


def _close_all() -> None:
    for feed in _alive(_living):
        feed.close(ClosedError("a Loader was asked for a batch after the session closed at exit"))
    for each in _alive(crew.living):
        each.close()


def _disown_all() -> None:
    for registry in (_living, crew.living):
        for each in _alive(registry):
            each.disown()
            # Never freed: that would run the parent's generators and close its event loop.
            never_free(each)
        registry.clear()


hooks.pause_background.append(_pause_all)
hooks.close_background.append(_close_all)
hooks.forked.append(_disown_all)
hooks.activities["loaders"] = lambda: [feed.describe() for feed in _alive(_living)]
