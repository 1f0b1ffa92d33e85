"""On an event loop, a large graph is compiled by its first call's instruction, off the loop."""

import asyncio
import threading
import traceback

import numpy as np
import pytest

import aioflow as af
from aioflow.graphs.execution import program
from aioflow.graphs.passes import fusion
from aioflow.testing import assert_close
from tests.support import LIMIT

pytestmark = pytest.mark.usefixtures("aioflow_session")


@pytest.fixture
def compiler(monkeypatch):
    """Makes every graph count as large, and holds compilation until `go` is set."""

    class Compiler:
        go, threads = threading.Event(), []

    def held(*args):
        Compiler.threads.append(threading.current_thread())
        assert Compiler.go.wait(LIMIT)
        return fuse(*args)

    fuse = fusion.fuse
    monkeypatch.setattr(fusion, "fuse", held)
    monkeypatch.setattr(program, "_MIN_OPS_TO_DEFER", 1)
    yield Compiler
    Compiler.go.set()


async def test_calls_return_before_it_is_compiled_and_keep_their_order(backend, compiler):
    x, state, grid = af.ones(2), af.zeros(2), af.zeros((2, 2))

    @af.graph
    def step(x, column):
        state[...] += x
        column += state
        return (state * 10)[::-1], {"twice": state * 10}

    first, _ = step(x, grid[:, 0])
    x += 1
    state *= 3
    second, third = step(x, grid[:, 0])
    compiler.go.set()
    assert_close(
        await af.stack([first, second, third["twice"], state]), np.outer([10, 50, 50, 5], [1, 1.0])
    )
    assert_close(await step(x, grid[:, 1])[0], [70.0, 70.0])
    assert_close(grid, [[6.0, 7.0]] * 2)
    assert threading.current_thread() not in compiler.threads


async def test_a_failure_names_both_lines_and_spoils_only_what_depends_on_it(backend, compiler):
    @af.op(shape=lambda x: x)
    def broken(x):
        raise KeyError("no such thing")

    @af.graph
    def function(x, y):
        bad = broken(x)
        return bad + 1, y + 1

    compiler.go.set()
    bad, good = function(af.ones(2), af.ones(2))
    passed_on, spared = af.graph(lambda x, y: (x * 2, y * 2))(bad, good)
    assert_close(await spared, [4.0, 4.0])
    with pytest.raises(KeyError) as caught:
        await passed_on
    report = "".join(traceback.format_exception(caught.value))
    assert "bad = broken(x)" in report and "bad, good = function(" in report


async def test_a_cancelled_call_leaves_compiling_to_the_next_and_closing_waits_for_neither(
    compiler, gate
):
    x, graph = af.ones(2), af.graph(lambda x: x + 1)
    gate.hold(x)
    with pytest.raises(asyncio.CancelledError):
        async with af.scope():
            first = graph(x)
            raise asyncio.CancelledError
    with pytest.raises(af.InstructionCancelled):
        await first
    second = graph(x)
    graph.close()
    gate.open()
    compiler.go.set()
    assert_close(await second, [2.0, 2.0])


async def test_random_draws_and_collectives_keep_their_turn(compiler):
    random, twin = af.random.Generator(3), af.random.Generator(3)
    drawn = af.graph(lambda: random.uniform((2,)) + 0)(), random.uniform((2,))
    compiler.go.set()
    assert_close(await af.stack(drawn), af.stack([twin.uniform((2,)), twin.uniform((2,))]))
    assert_close(await af.graph(lambda x: af.dist.all_reduce(x * 2) + 1)(af.ones(1)), [3.0])


async def test_call_async_traces_off_the_loop_while_known_signatures_run(device):
    entered, go, threads = threading.Event(), threading.Event(), []

    @af.graph
    def double(x):
        threads.append(threading.current_thread())
        if len(x) == 3:
            entered.set()
            assert go.wait(LIMIT)
        return x * 2

    await asyncio.to_thread(double.warmup, af.ones(2))
    calls = [asyncio.create_task(double.call_async(af.full(3, n))) for n in (1.0, 2.0)]
    assert await asyncio.to_thread(entered.wait, LIMIT)
    known = double(af.ones(2)), await double.call_async(af.ones(2))
    go.set()
    assert_close(af.concat([*known, *await asyncio.gather(*calls)]), [2.0] * 7 + [4.0] * 3)
    assert len(threads) == 2 and threading.current_thread() not in threads


async def test_call_async_raises_what_tracing_does_and_runs_nothing_if_cancelled():
    with pytest.raises(af.TraceError, match=r"test_program\.py"):
        await af.graph(lambda x: float(x)).call_async(af.ones(()))
    state, entered, go = af.zeros(()), threading.Event(), threading.Event()

    @af.graph
    def count():
        entered.set()
        assert go.wait(LIMIT)
        state[...] += 1

    call = asyncio.create_task(count.call_async())
    assert await asyncio.to_thread(entered.wait, LIMIT)
    call.cancel()
    go.set()
    await af.drain()
    await count.call_async()
    assert call.cancelled() and await state == 1
