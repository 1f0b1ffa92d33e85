"""Priority, cost, concurrency and changed limits, under both decorators."""

import asyncio
import math
import random

import pytest

import aioflow as af
from aioflow.serving import all_stats
from aioflow.serving.batching.retry import Bisection
from aioflow.serving.core.calls import Call
from aioflow.serving.core.queue import CallQueue
from tests.serving.models import (
    NEVER,
    Counter,
    Model,
    counted,
    fixture_of,
    newest_record,
    outcomes,
    read,
    started,
    until,
)

model = fixture_of(Model)
BOTH = pytest.mark.parametrize("decorator", [af.batched, af.streaming])


def tens(item):
    return item // 10


class Echo:
    """Either decorator around a function that answers with the item, held at its first call."""

    def __init__(self, decorator, **options):
        self.groups, self.go = [], asyncio.Event()

        async def echo(listed):
            items = [getattr(each, "item", each) for each in listed]
            self.groups.append(items)
            await self.go.wait()
            if decorator is af.streaming:
                for request in listed:
                    request.emit(request.item)
                    request.finish()
            return items

        wait = {"max_wait": 0} if decorator is af.batched else {}
        self.call = decorator(echo, promote_after=math.inf, **wait, **options)
        self._one = self.call if wait else lambda item: anext(self.call(item))

    async def ask(self, *items):
        tasks = await started(*map(self._one, items))
        await until(lambda: self.groups)
        return tasks

    async def finish(self, tasks):
        self.go.set()
        return await outcomes(tasks)


@BOTH
async def test_lower_priorities_go_first_and_equal_ones_in_order(decorator):
    echo = Echo(decorator, max_size=2, priority=tens)
    tasks = await echo.ask(98, 99) + await echo.ask(31, 25, 30, 7, 21, -5)
    await echo.finish(tasks)
    assert echo.groups == [[98, 99], [-5, 7], [25, 21], [31, 30]]


@BOTH
async def test_a_full_queue_sheds_its_least_urgent_request(decorator):
    echo = Echo(decorator, max_size=1, max_queue=3, priority=tens)
    tasks = await echo.ask(90) + await echo.ask(20, 21, 10, 22, 30, 0)
    full = af.Overloaded
    assert await echo.finish(tasks) == [90, 20, full, 10, full, full, 0]
    assert "shed this one" in str(tasks[2].exception())
    stats = echo.call.stats()
    assert (stats.requests, stats.refused, stats.shed) == (5, 3, 1)


@BOTH
async def test_old_requests_are_promoted_but_never_crowd_out_urgent_ones(decorator):
    echo = Echo(decorator, max_size=2, priority=lambda item: item // 100)
    echo.call.configure(promote_after=0)
    tasks = await echo.ask(0, 1) + await echo.ask(100, 101, 102, *range(2, 20))
    await echo.finish(tasks)
    assert echo.groups[1:6] == [[2, 3], [4, 5], [6, 7], [8, 9], [100, 10]]
    assert echo.groups[10:] == [[101, 19], [102]]


@BOTH
async def test_cost_sees_the_whole_batch_and_an_item_over_it_goes_alone(decorator):
    echo = Echo(decorator, cost=lambda items: len(items) * max(items), max_cost=12)
    tasks = await echo.ask(12) + await echo.ask(1, 2, 4, 3, 50, 1, 6, 1)
    assert await echo.finish(tasks) == [12, 1, 2, 4, 3, 50, 1, 6, 1]
    assert echo.groups == [[12], [1, 2, 4], [3], [50], [1, 6], [1]]


@BOTH
async def test_an_item_with_no_cost_or_priority_fails_alone(decorator):
    ranks = {1: 0, 2: 0, "x": 0, 3: "high", 4: math.nan}
    echo = Echo(decorator, cost=sum, max_cost=99, priority=ranks.__getitem__)
    tasks = await echo.ask(1) + await echo.ask(2, "x", 1, 3, 4, 5)
    assert await echo.finish(tasks) == [1, 2, TypeError, 1, TypeError, ValueError, KeyError]
    assert "priority must give a number, not str" in str(tasks[4].exception())
    assert echo.call.stats().failed == 1


@BOTH
async def test_limits_change_while_it_runs(decorator):
    echo = Echo(decorator, max_size=1, max_queue=1)
    tasks = await echo.ask(0) + await echo.ask(1, 2)
    echo.call.configure(max_size=3, max_queue=None)
    tasks += await echo.ask(3, 4, 5)
    assert await echo.finish(tasks) == [0, 1, af.Overloaded, 3, 4, 5]
    assert echo.groups == [[0], [1, 3, 4], [5]]
    with pytest.raises(ValueError, match=r"echo\.configure: max_size must be at least 1"):
        echo.call.configure(max_size=0)
    with pytest.raises(TypeError, match="cannot change key, only max_size"):
        echo.call.configure(key=len)


@BOTH
async def test_stats_have_cumulative_histograms_under_the_given_name(decorator):
    echo = Echo(decorator, max_size=3, name="echoes")
    assert math.isnan(echo.call.stats().size.quantile(0.5))
    tasks = await echo.ask(0) + await echo.ask(1, 2, 3)
    assert (echo.call.stats().running, echo.call.stats().queued) == (1, 3)
    await echo.finish(tasks)
    await af.drain()
    stats = echo.call.stats()
    assert all_stats()[-1] == stats and stats.name == newest_record()["name"] == "echoes"
    assert stats.size.buckets[:3] == ((1, 1), (2, 1), (4, 2))
    assert (stats.size.mean, stats.size.quantile(0.5), stats.size.quantile(0.99)) == (2, 1, 4)
    assert stats.wait_seconds.buckets[-1] == (math.inf, 4)
    assert stats.run_seconds.count == 2 and stats.run_seconds.sum > 0


@BOTH
@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"priority": 1}, TypeError, "priority must be a function of one item"),
        ({"cost": len}, ValueError, "cost and max_cost go together"),
        ({"cost": len, "max_cost": -1}, ValueError, "max_cost must be 0 or more"),
        ({"name": 3}, TypeError, "name must be a string"),
    ],
)
def test_bad_options_name_their_decorator(decorator, options, kind, said):
    with pytest.raises(kind, match=f"{decorator.__name__}: {said}"):
        decorator(**options)


async def test_a_batch_that_has_reached_its_cost_does_not_wait(model):
    double = model(max_wait=NEVER, cost=sum, max_cost=10, key=lambda item: item % 2)
    odd, *even = await double.ask(1, 4, 6, 8, 4)
    assert await outcomes(even[:3]) == [8, 12, 16]
    assert double.batches == [[4, 6], [8]]
    double.call.configure(max_cost=4)
    assert await even[3] == 8 and not odd.done()
    double.call.configure(max_wait=0)
    assert await odd == 2


async def test_cost_counts_the_padding_of_pad_to():
    double = Model("plain", max_size=8, max_wait=NEVER, pad_to=[2], cost=len, max_cost=7)
    tasks = await double.ask(1, 2, 3, 4)
    await af.drain()
    assert await outcomes(tasks) == [2, 4, 6, 8]
    assert double.batches == [[1, 2], [3, 4]]


async def test_cost_counts_the_streams_that_are_active():
    count = Counter("plain", held=True, cost=sum, max_cost=6, max_buffer=2)
    paused = await count.call(4)
    count.allow()
    tasks = await count.ask(3, 1)
    await af.drain()  # with nothing to do until the first is read
    assert count.steps == [[4], [4]]
    assert await read(paused) == counted(4)
    assert await outcomes(tasks) == [counted(3), counted(1)]


async def test_several_batches_are_in_flight(model):
    af.configure(cores=1)
    double = model(held=True, max_size=2, max_wait=NEVER, concurrency=2)
    tasks = await double.ask(*range(10))
    await double.has_begun(2)
    assert (double.call.stats().running, double.call.stats().queued) == (4, 6)
    double.call.configure(concurrency=3)
    await double.has_begun(3)
    tasks[2].cancel()
    (reset,) = await started(af.session().areset(cancel=True))
    assert await outcomes(tasks[6:]) == [af.InstructionCancelled] * 4
    later = await double.ask(10, 11)
    double.release()
    await reset
    assert await outcomes(later) == [20, 22]
    assert len(await outcomes(tasks)) == 10 and len(double.batches) == 4


async def test_a_drain_answers_all_that_wait_for_several_batches(model):
    double = model(max_size=2, max_wait=NEVER, concurrency=3, key=lambda item: item % 5)
    tasks = await double.ask(*range(23))
    await af.drain()
    assert sum(map(len, double.finished)) == 23
    assert await outcomes(tasks) == list(range(0, 46, 2))


async def test_an_outage_is_not_searched_item_by_item():
    double = Model("plain", max_size=64, max_wait=NEVER)
    tasks = await double.ask(*range(-64, 0))
    assert await outcomes(tasks) == [ValueError] * 64
    assert (len(double.batches), double.call.stats().failed) == (14, 64)
    assert sum("not run alone" in "".join(t.exception().__notes__) for t in tasks) == 56
    assert await outcomes(await double.ask(*range(64))) == list(range(0, 128, 2))


@pytest.mark.parametrize("seed", range(3))
def test_bisection_blames_only_bad_items_unless_most_are_bad(seed):
    chance = random.Random(seed)
    for size in range(1, 130):
        start = chance.randrange(size)
        scattered = set(chance.sample(range(size), min(size, chance.randrange(8))))
        for bad in scattered, set(range(start, min(size, start + size // 3))):
            search, blamed, answered = Bisection(list(range(size))), [], []
            while search and not search.is_outage:
                if bad.isdisjoint(part := search.pop()):
                    search.succeeded()
                    answered += part
                elif search.failed(part):
                    blamed += part
            assert set(blamed + search.pop_all()) == bad
            assert sorted(answered) == sorted(set(range(size)) - bad)


@pytest.mark.parametrize("size", [32, 64, 100])
@pytest.mark.parametrize("period", [2, 4])
def test_good_items_at_regular_places_are_not_taken_for_an_outage(size, period):
    for offset in range(period):
        search, answered = Bisection(list(range(size))), []
        good = [item for item in range(2, size) if item % period == offset]
        while search and not search.is_outage:
            if set(part := search.pop()) <= set(good):
                search.succeeded()
                answered += part
            else:
                search.failed(part)
        assert sorted(answered) == good


@pytest.mark.parametrize("seed", range(5))
def test_the_queue_agrees_with_a_sorted_list(seed):
    chance, queue, waiting = random.Random(seed), CallQueue(3, has_priorities=True), []
    for _ in range(2000):
        if not waiting or chance.random() < 0.7:
            call = Call((), None)
            call.key, call.priority = chance.randrange(3), chance.choice([0, 1, chance.random()])
            queue.add(call)
            waiting.append(call)
        elif chance.random() < 0.3:
            queue.discard(waiting.pop(chance.randrange(len(waiting))))
        else:
            ranked = sorted(waiting, key=lambda call: call.priority)
            assert (queue.oldest, queue.least_urgent) == (waiting[0], ranked[-1])
            batch = queue.next_batch(aged_before=-1)
            assert batch == [call for call in ranked if call.key == ranked[0].key][:3]
            queue.take(batch)
            waiting = [call for call in waiting if call not in batch]
        keys = [call.key for call in waiting]
        assert len(queue) == len(waiting)
        assert queue.has_full_batch == any(keys.count(key) >= 3 for key in range(3))
