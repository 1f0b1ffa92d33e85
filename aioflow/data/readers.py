"""Where batches come from: the indices of a dataset, or the items of an iterable, in turn."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from aioflow._platform import running_loop
from aioflow.data import randomness
from aioflow.data.batch import Batch, Ending
from aioflow.data.posts import Leaver, Post
from aioflow.data.randomness import READ
from aioflow.data.recipe import Stop, blame, without_our_frames
from aioflow.runtime import AioflowError, Node

if TYPE_CHECKING:
    from aioflow.data.feed import Feed

_TURN = 0.001  # seconds after which an iterable that never awaits gives its loop a turn


class Reader:
    """Adds to its feed while that has room. As it is, it reads an indexable dataset's indices."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._plan = feed.plan
        self._start = feed.cursor.position
        self._ended = False

    def advance(self) -> None:
        """Called by the consumer. It does not wait."""
        split, length = self._plan.split, self._plan.length
        assert length is not None
        while not self._ended:
            start = self._start + self._feed.added * split.round_size
            if start >= length or not split.batches(length - start):
                self._end()
            elif self._feed.has_room():
                stop = min(start + split.round_size, length)
                self._feed.add(Batch(self._plan, range(start, stop)))
            else:
                return

    def instructions(self) -> list[Node]:
        return []

    def pause(self) -> None:
        pass

    def close(self) -> list[Leaver]:
        """Returns the threads that are going to end."""
        return []

    def _end(self, error: BaseException | None = None) -> None:
        if not self._ended:
            self._feed.add(Ending(error))
            self._ended = True


class _ItemReader(Reader):
    """Every rank reads all items. A resumed epoch reads again, and drops, those it has had."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._post = Post(f"read-{self._plan.name}", self._plan.origin, may_block=True)
        self._position = 0  # of the next item
        self._items: list[Any] = []

    def instructions(self) -> list[Node]:
        return self._post.instructions()

    def pause(self) -> None:
        self._post.pause()

    def _before_item(self) -> None:
        randomness.current.set((self._plan.key, READ, self._position))

    def _got(self, item: Any) -> None:
        self._position += 1
        if self._position > self._start:
            split = self._plan.split
            own = len(self._items) % split.world_size == split.rank
            # Another rank's item may have to stand in, for skipped ones or in a short last round.
            wanted = own or self._plan.skips or len(self._items) < split.world_size
            self._items.append(item if wanted else None)
            if len(self._items) == split.round_size:
                self._add_round()

    def _add_round(self) -> None:
        batch = Batch(self._plan, range(self._start, self._position), self._items)
        self._start, self._items = self._position, []
        self._feed.add(batch)
        self._feed.staff_workers()

    def _exhausted(self) -> None:
        if self._position < self._start:
            self._end(
                ValueError(
                    f"Loader: the state resumes at item {self._start}, but {self._plan.name} "
                    f"ended after {self._position}"
                )
            )
        elif self._items and not self._plan.split.drop_last:
            self._add_round()
        self._end()

    def _failed(self, error: BaseException) -> None:
        doing = f"reading item {self._position} of {self._plan.name}"
        self._end(blame(without_our_frames(error), doing, self._position))


class IterableReader(_ItemReader):
    """On a thread of its own, so that an iterable which blocks holds up no batch before it."""

    def __init__(self, feed: Feed, begin: Callable[[], Iterable[Any]]) -> None:
        super().__init__(feed)
        self._begin = begin
        self._iterator: Iterator[Any] | None = None

    def advance(self) -> None:
        if not self._ended and self._feed.has_room():
            self._feed.staff(self._post, f"read {self._plan.name}", self._read)

    def close(self) -> list[Leaver]:
        self.pause()
        if self._feed.inline:
            self._close_iterator()
        elif not self._ended:
            self._post.tidy(f"close {self._plan.name}", self._close_iterator, self._feed.context)
        return self._post.close()

    def _read(self, stop: Stop) -> None:
        while not self._ended and self._feed.has_room() and not stop():
            self._before_item()
            try:
                if self._iterator is None:
                    self._iterator = iter(self._begin())
                item = next(self._iterator, self)
            except BaseException as error:
                self._failed(error)
                return
            if item is self:
                self._exhausted()
            else:
                self._got(item)

    def _close_iterator(self) -> None:
        """So that a generator's `finally` runs now, and on the thread that ran the rest."""
        iterator, self._iterator = self._iterator, None
        if inspect.isgenerator(iterator) and not iterator.gi_running:
            iterator.close()


class AsyncReader(_ItemReader):
    """One task reads it all: on the caller's loop, to which the iterable may be tied.

    Under a plain `for` it has a loop of its own rather than a stream's, which a reset would end.
    """

    def __init__(
        self, feed: Feed, begin: Callable[[], AsyncIterable[Any]], *, own_loop: bool
    ) -> None:
        super().__init__(feed)
        self._begin = begin
        self._own_loop = own_loop
        self._driven = False
        self._room = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def advance(self) -> None:
        if self._ended:
            return
        if self._task is None:
            loop = asyncio.new_event_loop() if self._own_loop else running_loop()
            if loop is None:  # `aiter` was called outside one
                return
            name, context = f"aioflow-read-{self._plan.name}", self._feed.context.copy()
            self._task = loop.create_task(self._pump(), name=name, context=context)
            self._task.add_done_callback(self._pump_ended)
        if not self._soon(self._room.set):
            self._pump_ended(self._task)
        elif self._own_loop and not self._driven:
            self._feed.staff(self._post, f"read {self._plan.name}", self._drive)

    def pause(self) -> None:
        self._driven = False
        super().pause()
        if self._own_loop and self._task is not None:
            self._soon(self._task.get_loop().stop)

    def close(self) -> list[Leaver]:
        self.pause()
        if self._task is not None:
            self._soon(self._task.cancel)
            if self._own_loop:
                self._post.tidy(f"close {self._plan.name}", self._close_loop, self._feed.context)
        return self._post.close() if self._own_loop else [self]

    def join(self, timeout: float) -> bool:
        """It cannot block: the task may need this very thread."""
        return self._task is None or self._task.done()

    def _soon(self, callback: Callable[[], object]) -> bool:
        """False if the loop has closed."""
        assert self._task is not None
        try:
            self._task.get_loop().call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True

    async def _pump(self) -> None:
        iterator = None
        task = asyncio.current_task()
        assert task is not None
        turn_due = time.monotonic() + _TURN
        try:
            iterator = aiter(self._begin())
            while not task.cancelling():  # even if the iterable swallows that
                while not self._feed.has_room():
                    self._room.clear()
                    await self._room.wait()
                self._before_item()
                self._got(await anext(iterator))
                if time.monotonic() > turn_due:
                    await asyncio.sleep(0)
                    turn_due = time.monotonic() + _TURN
        except StopAsyncIteration:
            self._exhausted()
        except Exception as error:
            self._failed(error)
        finally:
            if inspect.isasyncgen(iterator) and not iterator.ag_running:
                await iterator.aclose()

    def _pump_ended(self, task: asyncio.Task[None]) -> None:
        if not self._ended and not self._feed.closed:
            cause = "the task that read it was cancelled, or its event loop has ended"
            self._end(AioflowError(f"Loader: {self._plan.name} cannot be read further: {cause}"))

    def _drive(self, stop: Stop) -> None:
        assert self._task is not None
        self._driven = True
        try:
            while not stop():
                self._task.get_loop().run_forever()
        finally:
            self._driven = False

    def _close_loop(self) -> None:
        assert self._task is not None
        loop = self._task.get_loop()

        async def wind_up() -> None:
            strays = asyncio.all_tasks() - {asyncio.current_task()}
            for task in strays - {self._task}:
                task.cancel()
            await asyncio.gather(*strays, return_exceptions=True)
            await loop.shutdown_asyncgens()
            await loop.shutdown_default_executor()

        with contextlib.closing(loop):
            winding = loop.create_task(wind_up())
            winding.add_done_callback(lambda _: loop.stop())
            while not winding.done():  # a pause may have left a `stop` in its queue
                loop.run_forever()
