"""Pipelines: results, bounds, failures, stats and their ends."""

import asyncio
import collections
import dataclasses
import io
import itertools
import json
import os
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import aioflow as af
from aioflow.data import Pipeline, WorkerError
from aioflow.data.engine import stats
from aioflow.data.engine.sizes import size_of
from aioflow.runtime import hooks
from aioflow_cli.views.monitor.activities import activity_tables
from tests.data.helpers import AsyncCounting, Counting, leftovers, lists, plain, until
from tests.support import LIMIT, run_python

SOURCES = [range, Counting, AsyncCounting]


def as_async(function):
    async def wrapped(item):
        await asyncio.sleep(0)
        return function(item)

    return wrapped


def as_plain(function):
    return function


STYLES = [as_plain, as_async]


def queued(pipeline):
    return [each.queued for each in pipeline.stats()]


@pytest.mark.parametrize("seed", range(12))
async def test_random_pipelines_equal_a_plain_loop_under_both_kinds_of_loop(seed):
    rng = random.Random(seed)
    expected = list(range(rng.choice([0, 1, 150])))
    limits = {"buffer": rng.choice([1, 2, 16]), "buffer_bytes": rng.choice([1, 1 << 20])}
    pipeline = Pipeline(rng.choice(SOURCES)(len(expected)), **limits)
    for _ in range(5):
        style, options = rng.choice(STYLES), {"concurrency": rng.choice([1, 3])}
        match rng.randrange(4):
            case 0:
                pipeline = pipeline.map(style(lambda x: x + 1), **options)
                expected = [x + 1 for x in expected]
            case 1:
                pipeline = pipeline.filter(style(lambda x: x % 3), **options)
                expected = [x for x in expected if x % 3]
            case 2:
                pipeline = pipeline.flat_map(style(lambda x: range(x, x + x % 4)), **options)
                expected = [y for x in expected for y in range(x, x + x % 4)]
            case 3:
                pipeline = pipeline.batch(4, collate=list, **options).map(sum)
                expected = [sum(expected[at : at + 4]) for at in range(0, len(expected), 4)]
    assert list(pipeline) == [x async for x in pipeline] == expected
    assert pipeline.stats()[-1].items == len(expected)
    assert not leftovers() and asyncio.all_tasks() == {asyncio.current_task()}


def test_workers_run_together_and_unordered_results_overtake(gate):
    threads, tasks = threading.Barrier(3, timeout=LIMIT), asyncio.Barrier(20)

    async def meet(item):
        await tasks.wait()
        return item

    pipeline = Pipeline(range(60)).map(meet, concurrency=20)
    assert len(list(pipeline.map(lambda _: threads.wait(), concurrency=3))) == 60
    results = iter(Pipeline(range(3)).map(lambda x: x or gate(x), concurrency=2, ordered=False))
    assert [next(results), next(results)] == [1, 2]
    gate.open()
    assert list(results) == [0]


def test_batches_are_collated_as_the_loader_does():
    samples = Pipeline(range(5)).map(lambda n: (np.full(2, n), n))
    assert lists(samples.batch(2, drop_last=True))[1:] == [[[[2, 2], [3, 3]], [2, 3]]]
    assert lists(Pipeline([[1], [2, 3]]).batch(5, collate=np.concatenate)) == [[1, 2, 3]]


def test_a_seed_fixes_the_shuffles_and_loops_differ():
    def loops(seed):
        pipeline = Pipeline(Counting(50)).map(int, concurrency=3).shuffle(10, seed=seed)
        return list(pipeline), list(pipeline)

    first, second = loops(1)
    assert (first, second) == loops(1) != loops(2)
    assert first != second and sorted(first) == list(range(50))
    assert all(item < place + 10 for place, item in enumerate(first))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("limit", "held"), [({"buffer": 3}, 4), ({"buffer_bytes": 2000}, 2)])
def test_queues_are_bounded_in_items_and_bytes(style, limit, held):
    pipeline = Pipeline(range(999), **limit).map(style(lambda _: {"x": np.zeros(1000, np.uint8)}))
    results = iter(pipeline)
    until(lambda: queued(pipeline)[1] == held)
    af.session().reset()
    assert pipeline.stats()[1].items == held and pipeline.stats()[1].queued_bytes == 1000 * held
    results.close()


@pytest.mark.parametrize(
    "item",
    [
        io.BytesIO(bytes(800)),
        [0.5] * 100,
        {bytes(800)},
        pd.DataFrame(np.zeros((50, 2))),
        pd.DataFrame({"id": range(20), "text": ["x" * 32] * 20}),
    ],
)
def test_other_holders_of_bytes_are_measured(item):
    assert size_of(item, []) == 800


def test_an_item_that_resists_being_measured_or_shown_is_like_any_other():
    class Record(dict):
        __getattr__ = dict.__getitem__

    class Sparse:
        @property
        def nbytes(self):
            raise RuntimeError("not defined")

    items = [Record(), Sparse(), 10**5000]
    for source in items, iter(items):
        assert list(Pipeline(source).map(lambda x: x)) == items
    with pytest.raises(ZeroDivisionError, match="worked on <int>"):
        list(Pipeline(items[2:]).map(lambda x: x // 0))


async def test_endless_generators_are_read_on_demand_and_closed_when_the_loop_is_left():
    closed = []

    def endless(item):
        try:
            yield from itertools.count()
        finally:
            closed.append(item)

    async def aendless(item):
        try:
            for number in itertools.count():
                yield number
        finally:
            await asyncio.sleep(0)
            closed.append("async")

    results = aiter(Pipeline([7], buffer=2).flat_map(endless).flat_map(aendless))
    assert [await anext(results) for _ in range(40)] == list(range(40))
    await results.aclose()
    assert set(closed) == {7, "async"} and not leftovers()


@pytest.mark.parametrize("style", STYLES)
def test_a_failure_comes_in_its_turn_and_names_the_stage_and_the_item(style):
    def decode(data):
        return 1 / (len(data) - 2)

    pipeline = Pipeline(["a", "bb", "ccc"]).map(str.encode)
    results = iter(pipeline.map(style(decode), concurrency=3, name="decode"))
    assert next(results) == -1
    with pytest.raises(ZeroDivisionError, match=r"'decode' worked on b'bb' .*1, 'bb'") as caught:
        next(results)
    assert (caught.value.stage, caught.value.index, caught.value.item) == ("decode", 1, b"bb")
    assert "in decode" in "".join(traceback.format_exception(caught.value))
    assert list(results) == [] and not leftovers()


def test_failures_are_skipped_up_to_the_budget(caplog):
    def build(**options):
        samples = Pipeline(range(8), **options).map(lambda x: x // (x != 1), name="divide")
        return samples.map(lambda x: np.zeros(1 + (x == 4)) + x).batch(8)

    errors = []
    pipeline = build(max_failures=2, on_error=errors.append)
    assert lists(pipeline) == [[[0], [2], [3], [5], [6], [7]]]
    assert [(each.stage, each.index) for each in errors] == [("divide", 1), ("batch", 4)]
    assert [each.failures for each in pipeline.stats()] == [0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"(?s)sample 4 has shape \(2,\).*max_failures=1"):
        list(build(max_failures=1))
    assert "ZeroDivisionError" in caplog.text and "'divide'" in caplog.text


def test_nothing_ends_a_loop_silently_and_a_source_is_never_skipped():
    with pytest.raises(af.InstructionError, match="StopIteration"):
        list(Pipeline([iter(())]).map(next))
    with pytest.raises(ZeroDivisionError, match="reading item 1 of source"):
        list(Pipeline((1 / x for x in (1, 0)), max_failures=None))
    with pytest.raises(TypeError, match="returned a coroutine"):
        list(Pipeline([0]).map(lambda x: asyncio.sleep(x)))


@pytest.mark.parametrize("catches", [False, True])
def test_a_task_group_that_fails_costs_only_its_item(catches):
    async def fetch(item):
        try:
            async with asyncio.TaskGroup() as group:
                part = group.create_task(as_async(lambda x: 6 // x)(item))
        except ExceptionGroup:
            if catches:
                return None
            raise
        return part.result()

    results = list(Pipeline([1, 0, 2, 0, 3], max_failures=2).map(fetch))
    assert results == ([6, None, 3, None, 2] if catches else [6, 3, 2]) and not leftovers()


def test_skipped_failures_do_not_pile_up_while_the_loop_is_busy():
    errors = []
    pipeline = Pipeline(range(500), max_failures=None, on_error=errors.append).map(lambda x: x / 0)
    results = iter(pipeline)
    until(lambda: pipeline.stats()[1].blocked_seconds)
    assert pipeline.stats()[1].failures == 16
    assert list(results) == [] and [each.index for each in errors] == list(range(500))


def test_processes():
    def spread(item):
        if item == 3:
            os._exit(3)
        yield os.getpid(), 1 // (item - 1)

    errors = []
    pipeline = Pipeline(range(4), max_failures=9, on_error=errors.append)
    results = iter(pipeline.flat_map(spread, processes=True))
    (pid, first), (_, second) = next(results), next(results)
    assert pid != os.getpid() and (first, second) == (-1, 1)
    assert "in spread" in "".join(traceback.format_exception(*errors))
    with pytest.raises(WorkerError, match="status 3 while stage 'spread' worked on 3"):
        next(results)
    assert not leftovers()


def test_a_process_maps_the_file_that_a_path_names_now_and_no_item_is_printed(tmp_path):
    @dataclasses.dataclass
    class Shard:
        rows: np.ndarray

        def __repr__(self):
            pytest.fail("this can take longer than the work")

    def shards():
        for number in range(2):
            assert turn.acquire(timeout=LIMIT)
            np.save(tmp_path / "new.npy", np.full(1000, number))
            yield Shard(np.load((tmp_path / "new.npy").replace(tmp_path / "a.npy"), mmap_mode="r"))

    turn, seen = threading.Semaphore(1), []
    for first in Pipeline(shards).map(lambda shard: int(shard.rows[0]), processes=True):
        seen.append(first)
        turn.release()
    assert seen == [0, 1]


def test_tensor_work_on_a_stream_whose_late_failure_belongs_to_its_stage():
    def model(batch):
        assert threading.current_thread().name.startswith("aioflow-model")
        return af.linalg.cholesky(batch[None].astype(float))

    errors, stream = [], af.Stream(name="model")
    pipeline = Pipeline([4, -1, 9], max_failures=1, on_error=errors.append).batch(1)
    assert lists(pipeline.map(model, stream=stream)) == [[[2]], [[3]]]
    assert [each.stage for each in errors] == ["model"]
    af.synchronize()


def test_stats_say_where_the_time_went(gate, monkeypatch):
    now = [1.0]
    monkeypatch.setattr(stats, "monotonic", lambda: now[0])
    pipeline = Pipeline(Counting(99), buffer=2).map(gate, name="slow").map(int)
    assert [each.items for each in pipeline.stats()] == [0, 0, 0]
    results = iter(pipeline)
    gate.wait_until_reached()
    until(lambda: queued(pipeline)[0] == 2 and pipeline.stats()[0].items == 3)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, results)
        until(lambda: results._run.waiters)
        now[0] += 5
        gate.open()
        assert len(reading.result()) == 99
    source, slow, last = found = pipeline.stats()
    assert source.blocked_seconds == slow.busy_seconds == last.starved_seconds == 5
    assert found.bottleneck == "slow" and slow.items_per_second == 99 / 5
    assert str(found).endswith("bottleneck: slow")
    shown = [each for each in hooks.activities["pipelines"]() if each["name"] == "slow"]
    assert [(each["pipeline"], each["bottleneck"]) for each in shown] == [("Counting", True)]


def test_traces_and_metrics_show_the_stages(tmp_path):
    from aioflow.metrics import Collector

    list(Pipeline(range(9), name="earlier"))
    with af.trace_to(tmp_path / "trace.json"):
        for _ in range(2):
            list(Pipeline(range(3), name="seen").map(as_async(int), name="fetch").map(abs))
    trace = json.loads((tmp_path / "trace.json").read_text())
    spans = collections.Counter(each["name"] for each in trace["traceEvents"] if each["ph"] == "X")
    assert spans["fetch"] == 6 and spans["abs"]
    stages = trace["otherData"]["pipelines"]
    assert [each["name"] for each in stages] == ["source", "fetch", "abs", "consumer"]
    assert sum(each["bottleneck"] for each in stages) == 1
    samples = [each for family in Collector().collect() for each in family.samples]
    labels = {"pipeline": "seen", "stage": "abs"}
    assert ("aioflow_pipeline_items_total", labels, 3) in [each[:3] for each in samples]


@pytest.mark.parametrize("slow", ["last", "consumer"])
def test_top_shows_the_bottleneck_of_a_long_pipeline_in_80_columns(slow, gate, monkeypatch):
    def shown():
        console = Console(width=80, file=io.StringIO())
        console.print(*activity_tables({"pipelines": hooks.activities["pipelines"]()}, 3))
        return [line.split() for line in console.file.getvalue().splitlines()]

    now = [1.0]
    monkeypatch.setattr(stats, "monotonic", lambda: now[0])
    pipeline = Pipeline([1], name="photos")
    for _ in range(10):
        pipeline = pipeline.map(abs)
    results = iter(pipeline.map(gate if slow == "last" else abs, name="last"))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(next, results)
        if slow == "last":
            gate.wait_until_reached()
            until(lambda: results._run.waiters)
        else:
            reading.result()
        now[0] += 2
        header, *rows = shown()
        gate.open()
    assert {"bottleneck", "second", "busy", "starved", "blocked"} <= set(header) and len(rows) == 8
    assert [row[1] for row in rows if "yes" in row] == [slow]
    results.close()
    assert not any(shown())


@pytest.mark.parametrize("source", SOURCES)
def test_resets_from_another_thread_lose_and_repeat_nothing(source):
    async def awaits(item):
        return await af.submit(int, item)

    def keep_resetting():
        rng = random.Random(0)
        while not done.wait(rng.random() * 0.004):
            af.session().reset(cancel=rng.random() < 0.7)

    pipeline = Pipeline(source(200), buffer=2).map(awaits, concurrency=3)
    pipeline = pipeline.map(lambda x: af.submit(int, x).result(), concurrency=2)
    pipeline = pipeline.batch(4).map(lambda x: x + 0, stream=af.Stream())
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        resetting = pool.submit(keep_resetting)
        try:
            seen = lists(pipeline)
        finally:
            done.set()
        resetting.result()
    assert seen == np.arange(200).reshape(-1, 4).tolist()


async def test_a_timeout_loses_nothing_and_cancelling_the_reader_cancels_the_stages():
    release, cancelled = asyncio.Event(), asyncio.Event()

    async def fetch(item):
        try:
            await (asyncio.Event() if item else release).wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return item

    async def read():
        async for _ in Pipeline([0, 1]).map(fetch, concurrency=2):
            asyncio.current_task().cancel()

    results = aiter(Pipeline([0]).map(fetch).batch(1))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(results), 0.01)
    release.set()
    assert [plain(each) async for each in results] == [[0]]
    await asyncio.wait([asyncio.create_task(read())])
    await asyncio.wait_for(cancelled.wait(), LIMIT)


def test_exit_in_the_middle_is_quiet():
    done = run_python("""
        import itertools

        async def fetch(item):
            return await asyncio.sleep(0.001, item)

        kept = iter(af.data.Pipeline(itertools.count()).map(fetch, concurrency=4).map(abs).batch(2))
        print(next(kept).tolist())
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0, 1]\n", "")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Pipeline("photos/"), "a path or text"),
        (lambda: Pipeline(3), "got int"),
        (lambda: Pipeline([], max_failures=-1), "max_failures must be at least 0"),
        (lambda: Pipeline([]).map(3), "expected a function"),
        (lambda: Pipeline([]).map(int, concurrency=0), "concurrency must be at least 1"),
        (lambda: Pipeline([]).map(asyncio.sleep, processes=True), "async function cannot"),
        (lambda: Pipeline([]).filter(Counting.__iter__), "a generator is always true"),
        (lambda: Pipeline([]).batch(2, output="jax"), "output is"),
        (lambda: [[*each, *each] for each in [Pipeline(iter([1]))]], "only once"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        build()
