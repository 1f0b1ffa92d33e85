"""Loading samples: the same code in a thread and in a worker process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from aioflow._platform import drop_our_frames
from aioflow.data import randomness, samples
from aioflow.data.errors import Interrupted
from aioflow.data.randomness import SAMPLE, EpochKey
from aioflow.runtime import InstructionCancelled, InstructionError, add_note

Stop = Callable[[], bool]  # whether the worker has been told to stop
Task = tuple[int, Any]  # a sample's index, and the item if an iterable gave it


class Failed(NamedTuple):
    error: BaseException


class Source(Protocol):
    def portion(self, count: int) -> int:
        """How many of a batch's `count` samples to claim at a time."""

    def load_all(self, key: EpochKey, tasks: list[Task], stop: Stop) -> list[Any]:
        """A sample or a `Failed` for each task, valid until the next call; or `Interrupted`."""


class Recipe(NamedTuple):
    indexable: Any  # None for an iterable
    transform: Callable[[Any], Any] | None
    flatten: bool

    def portion(self, count: int) -> int:
        return 1

    def load_all(self, key: EpochKey, tasks: list[Task], stop: Stop) -> list[Any]:
        outcomes = [self.load(key, *task) for task in tasks]
        # A reset that cancels also takes the tensor ops that the dataset was waiting for.
        if any(map(_was_cancelled, outcomes)) and stop():
            raise Interrupted
        return outcomes

    def load(self, key: EpochKey, index: int, item: Any) -> Any:
        outer = randomness.current.set((key, SAMPLE, index))
        try:
            if self.indexable is not None:
                item = self.indexable[index]
            if self.transform is not None:
                item = self.transform(item)
            return samples.flatten(item) if self.flatten else item
        except BaseException as error:
            return Failed(without_our_frames(error))
        finally:
            randomness.current.reset(outer)


def _was_cancelled(outcome: Any) -> bool:
    return type(outcome) is Failed and isinstance(outcome.error, InstructionCancelled)


def without_our_frames(error: BaseException) -> BaseException:
    drop_our_frames(error)
    return error


def blame(error: BaseException, doing: str, index: int | None = None) -> BaseException:
    """`error` with a note of what raised it, wrapped if it would end the user's loop silently."""
    silent = isinstance(error, (StopIteration, StopAsyncIteration))
    if silent or not isinstance(error, (Exception, KeyboardInterrupt, SystemExit)):
        cause, error = error, InstructionError(f"{doing} raised {error!r}")
        error.__cause__ = cause
    add_note(error, f"Raised while {doing}.")
    if index is not None:
        vars(error)["sample_index"] = index
    return error
