"""Runs an async job so that, when it is stopped, its `finally` blocks run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from aioflow.jobs.runner.watchdog import Watchdog

__all__ = ["run_coroutine"]


def run_coroutine(coroutine: Coroutine[Any, Any, object], watchdog: Watchdog) -> object:
    """Like `asyncio.run`. A stop cancels the task, or interrupts code that blocks its loop."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(_ignore_interrupts)
        task = loop.create_task(coroutine, name="job")
        cancellation = _TaskCancellation(task)
        with watchdog.cancelling(cancellation.attempt):
            while not task.done():
                try:
                    loop.run_until_complete(task)
                except KeyboardInterrupt:
                    # If it hit another task or a callback, run on until the job's task ends.
                    if watchdog.reason is None:
                        raise
        return task.result()


class _TaskCancellation:
    """Used on the main thread only, by the loop and by signal handlers."""

    def __init__(self, task: asyncio.Task[object]) -> None:
        self._task = task
        self._loop = task.get_loop()
        self._delivered = False

    def attempt(self, overdue: bool) -> bool:
        """Whether the task has been cancelled. If `overdue`, interrupts what blocks the loop."""
        if self._delivered or self._task.done():
            return True
        self._loop.call_soon_threadsafe(self._cancel)
        running = asyncio.current_task(self._loop)
        if overdue and self._loop.is_running():
            # Cancelling the interrupted task as well would cut short the awaits in its clean-up.
            self._delivered = running is self._task
            raise KeyboardInterrupt
        return False

    def _cancel(self) -> None:
        if not self._delivered:
            self._delivered = True
            self._task.cancel()


def _ignore_interrupts(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), KeyboardInterrupt):
        loop.default_exception_handler(context)
