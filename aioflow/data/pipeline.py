"""`af.data.Pipeline`: describes stages, and makes a run of the engine for each loop over it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import logging
import os
import secrets
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from aioflow import devices
from aioflow.data import arguments, operators
from aioflow.data.arguments import flag, integer
from aioflow.data.collation import Output
from aioflow.data.diagnostics import warn_of_shared_file
from aioflow.data.engine.iterators import AsyncResults, Results
from aioflow.data.engine.run import Run
from aioflow.data.engine.stage import Limits, Stage
from aioflow.data.engine.stats import CONSUMER, Meter, Stats
from aioflow.data.operators import Build
from aioflow.data.reports import Report
from aioflow.data.sources import Nestable, Source
from aioflow.runtime import Stream, add_note, capture_callsite, type_name

_SEED_BITS = 64
_MOST_UNREPORTED = 16  # skipped failures that wait for the loop; each holds its item

_log = logging.getLogger("aioflow.data")


class Pipeline(Nestable):
    """Stages that work on the items of `source` at the same time. Read it by `for` or `async for`.

    `source` is an iterable, an async iterable or a generator function. Each method returns a new
    pipeline with one more stage. Each loop runs it afresh, and leaving the loop ends the work.

    A stage's queue is full at `buffer` results or `buffer_bytes`. An exception is raised after the
    results before it, with the attributes `stage`, `item` and `index` (of its item in the source).
    The first `max_failures` (None for any number) are skipped instead: each is logged, or passed to
    `on_error` in the loop's thread. The source's own are never skipped. See docs/pipelines.md.
    """

    def __init__(
        self,
        source: Any,
        *,
        max_failures: int | None = 0,
        on_error: Callable[[Exception], object] | None = None,
        buffer: int = 16,
        buffer_bytes: int = 32 << 20,
        name: str | None = None,
    ) -> None:
        if isinstance(source, (str, bytes, os.PathLike)):
            raise TypeError("Pipeline: the source is a path or text; pass a list of items")
        self._source = Source(source)  # shared by the pipelines that are made from this one
        if not self._source.is_iterable:
            indexed = hasattr(type(source), "__getitem__")
            hint = ". Try Pipeline(range(len(dataset))).map(dataset.__getitem__)" * indexed
            raise TypeError(
                "Pipeline: a source is an iterable, an async iterable or a generator function; "
                f"got {type_name(source)}{hint}"
            )
        if max_failures is not None:
            max_failures = integer("Pipeline: max_failures", max_failures, 0)
        self._max_failures = max_failures
        self._on_error = arguments.plain_function("Pipeline: on_error", on_error)
        self._limits = Limits(
            integer("Pipeline: buffer", buffer, 1),
            integer("Pipeline: buffer_bytes", buffer_bytes, 1),
        )
        self._name = _checked_name("Pipeline", name) or self._source.name
        self._callsite = capture_callsite()
        self._steps: tuple[tuple[str, Callable[[Build], list[Stage]]], ...] = ()
        self._latest: Report | None = None
        self._loops = 0
        self._unordered = False

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        processes: bool = False,
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """Replace each item by `function(item)`, for up to `concurrency` items at a time.

        A coroutine function runs as tasks, on the loop of `async for`. A plain one runs on threads
        of its own, in `processes`, or on the thread of `stream`. Tensors in a result are computed
        before it goes on. Unless `ordered`, results go on as they finish. A reset that cancels what
        the function was waiting for has it called again.
        """
        return self._apply("map", function, concurrency, ordered, processes, stream, name)

    def filter(
        self,
        predicate: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        processes: bool = False,
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """Keep the items for which `predicate` is true. The options are those of `map`."""
        return self._apply("filter", predicate, concurrency, ordered, processes, stream, name)

    def flat_map(
        self,
        function: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        processes: bool = False,
        stream: Stream | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """Replace each item by all that `function(item)` gives. The options are those of `map`.

        A generator, async or not, is read only as the queue has room, except in a process or on a
        stream, where it is read to its end first.
        """
        return self._apply("flat_map", function, concurrency, ordered, processes, stream, name)

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        output: Literal["aioflow", "torch"] = "aioflow",
        device: devices.Device | str | None = None,
        concurrency: int = 1,
        name: str | None = None,
    ) -> Pipeline:
        """Collate each `size` items as a `Loader` does. With `collate=list` they stay as they are.

        An item whose shapes or keys differ from those of most fails alone.
        """
        build = partial(
            operators.batch,
            size=integer("Pipeline.batch: size", size, 1),
            drop_last=flag("Pipeline.batch: drop_last", drop_last),
            collate=arguments.plain_function("Pipeline.batch: collate", collate),
            output=Output.checked("Pipeline.batch", output, device, capture_callsite()),
            concurrency=integer("Pipeline.batch: concurrency", concurrency, 1),
        )
        return self._with(_checked_name("Pipeline.batch", name) or "batch", build)

    def shuffle(self, size: int, *, seed: int | None = None, name: str | None = None) -> Pipeline:
        """Mix the items in a buffer of `size`, which `buffer_bytes` does not bound.

        A `seed` fixes the order of the first loop over the pipeline, of the second, and so on.
        Under a `Loader`, its epoch counts the loops.
        """
        unordered = seed is None
        seed = secrets.randbits(_SEED_BITS) if seed is None else seed
        build = partial(
            operators.shuffle,
            size=integer("Pipeline.shuffle: size", size, 1),
            seed=integer("Pipeline.shuffle: seed", seed, 0),
        )
        return self._with(_checked_name("Pipeline.shuffle", name) or "shuffle", build, unordered)

    def stats(self) -> Stats:
        """A record for each stage of the latest loop, running or ended. Print it for a table."""
        if self._latest is None:
            meters = [Meter(name, "", 1) for name in self._names()]
            return Stats(dataclasses.replace(m.read(), starved_seconds=0.0) for m in meters)
        return self._latest.stats()

    def __iter__(self) -> Results:
        return Results(self._new_run(in_async_for=False), self)

    def __aiter__(self) -> AsyncResults:
        return AsyncResults(self._new_run(in_async_for=True), self)

    def __repr__(self) -> str:
        return f"<Pipeline {self._name!r}: {' -> '.join(self._names())}>"

    def _start_epoch(self, epoch: int) -> None:
        self._loops = epoch
        self._source.start_epoch(epoch)

    def _set_read_ahead(self, is_ahead: bool) -> None:
        self._source.set_read_ahead(is_ahead)

    def _is_unordered(self) -> bool:
        return self._unordered

    def _names(self) -> list[str]:
        return ["source", *(name for name, _ in self._steps)]

    def _apply(
        self,
        operator: str,
        function: Any,
        concurrency: int,
        ordered: bool,
        processes: bool,
        stream: Stream | None,
        name: str | None,
    ) -> Pipeline:
        what = f"Pipeline.{operator}"
        if not callable(function):
            raise TypeError(f"{what}: expected a function, not {type_name(function)}")
        if stream is not None and not isinstance(stream, Stream):
            raise TypeError(f"{what}: stream must be an af.Stream, not {type_name(stream)}")
        if flag(f"{what}: processes", processes) and stream is not None:
            raise ValueError(f"{what}: give processes=True or a stream, not both")
        if arguments.is_async(function) and (processes or stream is not None):
            raise ValueError(f"{what}: an async function cannot run in processes or on a stream")
        if inspect.isasyncgenfunction(function) and operator != "flat_map":
            raise TypeError(f"{what}: an async generator function needs flat_map")
        if inspect.isgeneratorfunction(function) and operator == "filter":
            raise TypeError(f"{what}: a generator is always true; a predicate returns its answer")
        build = partial(
            operators.apply,
            operator=operator,
            function=function,
            concurrency=integer(f"{what}: concurrency", concurrency, 1),
            ordered=flag(f"{what}: ordered", ordered),
            processes=processes,
            stream=stream,
        )
        if concurrency > 1 and stream is None and not (processes or arguments.is_async(function)):
            warn_of_shared_file(what, "concurrency", function, stacklevel=4)
        default = arguments.name_of(function).replace("<lambda>", operator)
        return self._with(_checked_name(what, name) or default, build, not ordered)

    def _with(
        self, name: str, build: Callable[[Build], list[Stage]], unordered: bool = False
    ) -> Pipeline:
        taken, unique, number = {*self._names(), CONSUMER}, name, 1
        while unique in taken:
            unique = f"{name}-{(number := number + 1)}"
        longer = copy.copy(self)
        vars(longer).update(
            _steps=(*self._steps, (unique, build)),
            _unordered=self._unordered or unordered,
            _latest=None,
            _loops=0,
        )
        return longer

    def _new_run(self, *, in_async_for: bool) -> Run:
        self._source.claim("Pipeline")
        first = Build("source", self._limits, self._callsite, self._loops)
        groups = [[operators.read(first, self._source, in_async_for=in_async_for)]]
        groups += [build(first._replace(name=name)) for name, build in self._steps]
        stages = [stage for group in groups for stage in group]
        run = _PipelineRun(
            "Pipeline", self._name, self._callsite, stages, in_async_for=in_async_for
        )
        run.budget, run.on_error, run.source = self._max_failures, self._on_error, self._source
        self._source.set_read_ahead(True)
        self._loops += 1
        meters = [group[-1].meter for group in groups]
        self._latest = run.report = Report(self._name, self._callsite, meters, run.consumer)
        return run


class _PipelineRun(Run):
    budget: int | None
    on_error: Callable[[Any], object] | None
    source: Source
    report: Report | None = None

    def __init__(self, *arguments: Any, in_async_for: bool) -> None:
        self._failures = 0  # guarded by the lock
        self._unreported: deque[BaseException] = deque()
        super().__init__(*arguments, in_async_for=in_async_for)

    def close(self, reason: BaseException | None = None) -> None:
        super().close(reason)
        if self.report is not None:
            self.report.end()

    def skip(self, error: BaseException) -> bool:
        self._failures += 1
        if self.budget is not None and self._failures > self.budget:
            if self.budget or self.on_error is not None:
                add_note(
                    error, f"It is not skipped, as the pipeline has max_failures={self.budget}."
                )
            return False
        self._unreported.append(error)
        self.throttled |= len(self._unreported) >= _MOST_UNREPORTED
        self.notify()
        return True

    def _finish(self) -> None:
        self.source.set_read_ahead(False)

    def _report_skipped(self) -> None:
        while self._unreported:
            error = self._unreported.popleft()
            if self.on_error is not None:
                self.on_error(error)
            else:
                _log.warning("skipped %r. %s", error, getattr(error, "__notes__", [""])[-1])
        if self.throttled:
            with self.lock:
                self.throttled = False
                for stage in self.stages:
                    stage.update()


def _checked_name(what: str, name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{what}: name must be a string, not {type_name(name)}")
    return name
