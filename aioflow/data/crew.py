"""A loader's workers: threads that load samples, or that each have a process do it."""

from __future__ import annotations

import weakref
from contextvars import Context
from typing import TYPE_CHECKING

from aioflow.data.posts import Leaver, Post
from aioflow.data.recipe import Recipe, Source, Stop
from aioflow.runtime import Callsite

if TYPE_CHECKING:
    from aioflow.data.processes import Child

living: weakref.WeakValueDictionary[int, Crew] = weakref.WeakValueDictionary()


class Crew:
    """Threads and processes start on first use, and again after a pause."""

    def __init__(
        self, name: str, origin: Callsite, recipe: Recipe, size: int, *, processes: bool
    ) -> None:
        self.posts = [Post(f"load-{name}", origin) for _ in range(size)]
        self.recipe = recipe
        self.processes = processes
        self.closed = False
        self._children: list[Child | None] = [None] * size  # each set by its post's thread
        if processes:
            from aioflow.data.processes import Nursery  # threads need none of its imports

            self._nursery = Nursery(name, recipe, size)
        living[id(self)] = self

    def source(self, number: int, stop: Stop) -> Source:
        """Called by the thread of the post with that number."""
        if not self.processes:
            return self.recipe
        child = self._children[number]
        if child is None or child.dismissed:
            child = self._children[number] = self._nursery.new_child()
        child.start(stop)
        return child

    def pids(self) -> list[int]:
        return [pid for child in self._children if child and (pid := child.pid)]

    def pause(self) -> None:
        for post in self.posts:
            post.pause()
        for post, child in zip(self.posts, self._children, strict=True):
            if child is not None and not child.dismissed:
                child.dismiss()
                post.tidy("end a worker process", child.end, Context())
        if self.processes:
            self._nursery.forget_dataset()

    def close(self) -> list[Leaver]:
        """Returns the threads that are going to end."""
        self.closed = True
        living.pop(id(self), None)
        self.pause()
        return [worker for post in self.posts for worker in post.close()]

    def disown(self) -> None:
        """In a forked child."""
        self.closed = True
        for child in self._children:
            if child is not None:
                child.disown()
        self.posts, self._children = [], []
