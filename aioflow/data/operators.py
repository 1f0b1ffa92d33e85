"""The engine's stages for each of a pipeline's methods."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aioflow.data import arguments, samples
from aioflow.data.collation import Listed, Output, Rows
from aioflow.data.engine.stage import NOTHING, Entry, InlineStage, Limits, Stage, origin_of
from aioflow.data.engine.stats import Meter
from aioflow.data.engine.tasks import TaskStage
from aioflow.data.engine.threads import ThreadStage, Worker
from aioflow.data.engine.worker_pool import WorkerPool
from aioflow.data.errors import Failed, failed, short_repr
from aioflow.data.randomness import ShuffleBuffer
from aioflow.data.sources import Source
from aioflow.runtime import (
    Callsite,
    Stream,
    issue_unthrottled,
    pool_of,
    prepare_background,
    private_pool,
    queue_of,
    result_of,
)


class Build(NamedTuple):
    """What a stage is made from, apart from its method's arguments."""

    name: str
    limits: Limits
    callsite: Callsite
    loop_number: int

    def pool(self, size: int, *, may_block: bool = False) -> WorkerPool:
        return WorkerPool(
            f"stage-{self.name}", self.callsite, "pipeline", size, may_block=may_block
        )


def read(build: Build, source: Source, *, in_async_for: bool) -> Stage:
    if type(source.given) in (list, tuple, range):  # reading these needs no thread
        entries = ((item, 0, origin_of(at, item)) for at, item in enumerate(source.given))
        return InlineStage(Meter(build.name, "inline", 1), build.limits, lambda _: entries)
    options: dict[str, Any] = {"expands": True, "names_failures": True}
    if source.reads_async(in_async_for=in_async_for):
        return TaskStage(build.name, lambda _: source.begin(), 1, build.limits, **options)
    pool = build.pool(1, may_block=True)
    return ThreadStage(build.name, lambda *_: source.begin(), pool, build.limits, **options)


def apply(
    build: Build,
    *,
    operator: str,
    function: Callable[[Any], Any],
    concurrency: int,
    ordered: bool,
    processes: bool,
    stream: Stream | None,
) -> list[Stage]:
    """`map`, `filter` or `flat_map`."""
    expands = operator == "flat_map"
    options: dict[str, Any] = {"expands": expands, "ordered": ordered, "names_failures": True}
    if arguments.is_async(function):

        async def keep_if_true(item: Any) -> Any:
            return item if await function(item) else NOTHING

        chosen = keep_if_true if operator == "filter" else function
        return [TaskStage(build.name, chosen, concurrency, build.limits, **options)]

    for mode in _torch_modes():
        function = partial(_each_in_mode if expands else _in_mode, mode, function)
    pool = build.pool(concurrency)
    if processes:
        pool.use_processes("Pipeline", build.name, partial(_results, function, expands))
    kind = "processes" if processes else "threads" if stream is None else "stream"

    def call_elsewhere(item: Any, worker: Worker) -> list[Any]:
        if stream is not None:
            return _on_stream(stream, build, partial(_results, function, expands, item))
        return pool.process(worker.number, worker.stop).call(
            (item,), worker.stop, lambda: f"while stage {build.name!r} worked on {short_repr(item)}"
        )

    def work(item: Any, worker: Worker) -> Any:
        if kind == "threads":
            result = function(item)
        else:
            results = call_elsewhere(item, worker)
            result = results if expands else results[0]
        arguments.refuse_coroutine("Pipeline", result)
        if operator == "filter" and type(result) is not Failed:
            return item if result else NOTHING
        return result

    return [ThreadStage(build.name, work, pool, build.limits, kind=kind, **options)]


def _torch_modes() -> Iterator[Callable[[], Any]]:
    """They belong to a thread, so a `no_grad` around the loop would miss the stages."""
    if (torch := sys.modules.get("torch")) is not None:
        if not torch.is_grad_enabled():
            yield torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            yield partial(torch.autocast, device, torch.get_autocast_dtype(device))


def _in_mode(mode: Callable[[], Any], function: Callable[[Any], Any], item: Any) -> Any:
    with mode():
        return function(item)


def _each_in_mode(mode: Callable[[], Any], function: Callable[[Any], Any], item: Any) -> Any:
    with mode():  # its thread does nothing else until it ends
        yield from function(item)


def _results(function: Callable[[Any], Any], expands: bool, item: Any) -> Iterator[Any]:
    try:
        yield from function(item) if expands else [function(item)]
    except Exception as error:
        yield failed(error)


def _on_stream(stream: Stream, build: Build, results: Callable[[], Iterator[Any]]) -> list[Any]:
    """Not by `submit`, which would swap tensors for their arrays and have drains wait."""
    context = copy_context()
    context.run(private_pool.set, pool_of(stream))
    new = prepare_background(
        build.name, lambda: list(results()), queue_of(stream), build.callsite, context
    )
    issue_unthrottled(new)
    values: list[Any] = result_of(new)
    for each in values:
        if type(each) is Failed and len(values) == 1:
            raise each.error  # as on a thread, so that it is tried again if a reset caused it
    return values


def batch(
    build: Build,
    *,
    size: int,
    drop_last: bool,
    collate: Callable[[list[Any]], Any] | None,
    output: Output,
    concurrency: int,
) -> list[Stage]:
    """One stage gathers the entries, and the next collates them."""
    gathered: list[Entry] = []

    def take_all() -> list[Entry]:
        entries = gathered.copy()
        gathered.clear()
        return [(entries, sum(each[1] for each in entries), entries[0][2])] if entries else []

    def push(entry: Entry) -> list[Entry]:
        gathered.append(entry)
        return take_all() if len(gathered) == size else []

    def work(entries: list[Entry], _: Worker) -> list[Any]:
        if collate is None:
            return _stack(entries, output)
        items = [each[0] for each in entries]
        if collate is list:
            return [items]
        listed = Listed(collate, output.device)
        for row, item in enumerate(items):
            listed.put(row, item)
        return [output.build(listed.collate(dict.fromkeys(range(len(items)), 0)))]

    meter, pool = Meter(build.name, "inline", 1), build.pool(concurrency)
    return [
        InlineStage(meter, Limits(items=1), push, None if drop_last else take_all),
        _CollateStage(build.name, work, pool, build.limits, expands=True, names_failures=True),
    ]


class _Misfit(Exception):
    """Carries the failure of one entry of a batch."""


class _CollateStage(ThreadStage):
    def _culprit(self, item: Any, origin: Any, error: BaseException) -> tuple[Any, Any, Any]:
        if isinstance(error, _Misfit):
            (value, _, origin), cause = error.args
            return value, origin, cause
        return [each[0] for each in item], origin, error


def _stack(entries: list[Entry], output: Output) -> list[Any]:
    """A failure for each entry that does not fit, then the batch of the rest."""
    rows, indices = Rows(len(entries), output.device), {}
    errors: dict[int, BaseException] = {}
    for row, (item, _, origin) in enumerate(entries):
        try:
            rows.put(row, samples.flatten(item, output.to_torch))
            indices[row] = origin[0]
        except (TypeError, ValueError) as error:
            errors[row] = failed(error).error
    errors |= rows.misfits(indices)
    results: list[Any] = [Failed(_Misfit(entries[row], errors[row])) for row in sorted(errors)]
    if good := {row: index for row, index in indices.items() if row not in errors}:
        results.append(output.build(rows.collate(good)))
    return results


def shuffle(build: Build, *, size: int, seed: int) -> list[Stage]:
    sequence = np.random.SeedSequence(seed, spawn_key=(build.loop_number,))
    buffer: ShuffleBuffer[Entry] = ShuffleBuffer(size, sequence)
    return [InlineStage(Meter(build.name, "inline", 1), build.limits, buffer.push, buffer.flush)]
