"""Cycles through child tasks, batchers and loaders raise, and what only looks like one does not."""

import asyncio
from itertools import product

import anyio
import pytest

import aioflow as af
from tests.support import LIMIT


async def in_task_group(instruction):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(instruction.wait())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def in_anyio_task_group(instruction):
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(instruction.wait)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def awaited_later(instruction):
    task = asyncio.create_task(instruction.wait())
    await asyncio.sleep(0.1)
    await task


async def by_wait(instruction):
    (task,), _ = await asyncio.wait([asyncio.create_task(instruction.wait())])
    task.result()


def behind_its_own_waiter(gate, wait):
    """A writer that calls `wait` with a reader which was issued after it."""
    file, later = af.Resource(), []

    async def writer():
        return await wait(later[0])

    first = af.submit(writer, writes=[file], reads=[gate.hold()])
    later.append(af.submit(int, reads=[file], name="reader"))
    gate.open()
    return first


@pytest.mark.parametrize(
    "wait",
    [
        asyncio.gather,
        lambda each: asyncio.gather(asyncio.gather(*[each.wait() for _ in range(2000)])),
        lambda each: asyncio.wait_for(asyncio.ensure_future(each), 2 * LIMIT),
        asyncio.shield,
        in_task_group,
        in_anyio_task_group,
        awaited_later,
        by_wait,
        lambda each: asyncio.wait([each, af.submit(int)]),
    ],
)
def test_a_cycle_through_a_child_task(gate, wait):
    lines = r"writer \(issued at .*test_wait_cycles.py:\d+\)\n  reader \(issued at"
    with pytest.raises(af.DeadlockError, match=lines):
        behind_its_own_waiter(gate, wait).result(LIMIT)


@pytest.mark.parametrize("limit", [{"timeout": 0.2}, {"return_when": asyncio.FIRST_COMPLETED}])
def test_a_wait_that_can_end_without_the_instruction_is_no_cycle(gate, limit):
    async def wait(reader):
        others = [] if "timeout" in limit else [asyncio.create_task(asyncio.sleep(0.2))]
        return (await asyncio.wait([reader, *others], **limit))[1] == {reader}

    assert behind_its_own_waiter(gate, wait).result(LIMIT)


def test_a_task_that_the_instruction_can_leave_behind_may_wait_for_it(gate):
    async def leave_behind(reader):
        tasks = [asyncio.create_task(each) for each in (reader.wait(), asyncio.sleep(0.2))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0]

    async def finish(task):
        return await task

    assert af.submit(finish, behind_its_own_waiter(gate, leave_behind)).result(LIMIT) == 0


@pytest.mark.parametrize(
    ("caller", "model"),
    [*product(["coroutine", "gather"], ["tensor", "blocking", "async"]), ("function", "tensor")],
)
def test_a_writer_that_awaits_a_batch_which_reads_the_same(caller, model):
    weights = af.ones(1)

    async def on_loop(items):
        return await (weights * 2)

    models = {"tensor": lambda _: weights * 2, "blocking": lambda _: (weights * 2).numpy()}
    predict = af.batched(models.get(model, on_loop))

    async def tune():
        with pytest.raises(af.DeadlockError, match="batch of"):
            await (asyncio.gather(predict(0)) if caller == "gather" else predict(0))

    function = (lambda: asyncio.run(tune())) if caller == "function" else tune
    af.submit(function, writes=[weights]).result(LIMIT)
    assert asyncio.run(predict(0)) == 2


async def test_two_batched_functions_that_call_each_other():
    @af.batched
    async def ping(items):
        return [await pong(0)]

    @af.batched
    async def pong(items):
        return [await ping(0)]

    with pytest.raises(af.DeadlockError):
        await asyncio.wait_for(ping(0), LIMIT)


class Reading:
    """Its samples from the `first` on need the weights."""

    def __init__(self, weights, first=0, before=int):
        self.weights, self.first, self.before = weights, first, before

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.weights.item() if index >= self.first else self.before()


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("iterable", [False, True])
def test_a_writer_that_waits_for_a_loader_which_reads_the_same(blocking, iterable):
    weights = af.ones(1)
    samples = (weights.item() for _ in range(4)) if iterable else Reading(weights)
    loader = af.data.Loader(samples, batch_size=1)

    async def train():
        return [batch async for batch in loader]

    with pytest.raises(af.DeadlockError, match="waits for itself"):
        af.submit((lambda: list(loader)) if blocking else train, writes=[weights]).result(LIMIT)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("kind", ["iterable", "child task", "pipeline"])
def test_a_writer_that_waits_for_async_loading_which_reads_the_same(blocking, kind):
    weights = af.ones(1)

    async def read(_):
        return await weights

    async def samples():
        yield await (asyncio.gather(read(0)) if kind == "child task" else weights)

    source = af.data.Pipeline([0]).map(read).batch(1)
    source = source if kind == "pipeline" else af.data.Loader(samples)

    async def train():
        return [batch async for batch in source]

    with pytest.raises(af.DeadlockError, match="waits for itself"):
        af.submit((lambda: list(source)) if blocking else train, writes=[weights]).result(LIMIT)


def test_only_the_next_batch_counts(gate):
    weights = af.ones(1)
    loader = af.data.Loader(Reading(weights, 1, lambda: gate(5)), batch_size=1, workers=2)
    first = af.submit(lambda: next(iter(loader)), writes=[weights])
    with pytest.raises(TimeoutError):
        first.result(0.3)
    gate.open()
    assert first.result(LIMIT).item() == 5


@pytest.mark.parametrize("through", ["await", "child task", "drain"])
async def test_a_task_cannot_wait_for_work_that_reads_it(through):
    async def prepare():
        if through == "drain":
            await af.drain()
        await (dependent if through == "await" else in_task_group(dependent))

    task = asyncio.create_task(prepare(), name="preparation")
    dependent = af.submit(int, reads=[task], name="dependent")
    with pytest.raises(af.DeadlockError, match=r"preparation waits for dependent.*test_wait"):
        await asyncio.wait_for(dependent, LIMIT)


async def test_a_task_that_work_reads_may_wait_for_other_work(gate):
    held = gate.hold()
    task = asyncio.create_task(held.wait())
    dependent = af.submit(int, reads=[task])
    await asyncio.sleep(0)
    gate.open()
    assert await dependent == 0
