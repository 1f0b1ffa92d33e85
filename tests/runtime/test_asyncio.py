"""Instructions among asyncio's tasks and futures."""

import asyncio
import concurrent.futures
import contextvars
import dataclasses
import gc
import threading
import weakref

import pytest

import aioflow as af
from tests.support import LIMIT, boom, run_python


async def tasks_by_name():
    return {task.get_name(): task for task in asyncio.all_tasks()}


async def echo(value):
    return value


@pytest.mark.parametrize("named", [False, True])
async def test_a_coroutine_awaits_its_dependencies_as_a_named_task(gate, named):
    stream = af.Stream() if named else None
    waiting = af.submit(echo, af.submit(gate, 7), stream=stream, name="the echo")
    task = (await af.submit(tasks_by_name, stream=stream))["the echo"]
    assert not task.done() and not waiting.done()
    gate.open()
    assert await waiting == 7


async def test_the_task_that_waited_is_the_one_that_runs(gate):
    async def own_task(_):
        return asyncio.current_task()

    waiting = af.submit(own_task, gate.hold())
    task = (await af.submit(tasks_by_name))["own_task"]
    gate.open()
    assert await waiting is task


@pytest.mark.parametrize("how", ["task", "instruction", "failed input"])
async def test_a_waiting_task_and_its_instruction_end_together(gate, how):
    async def ended(task):
        await asyncio.wait([task])

    def source():
        gate()
        if how == "failed input":
            boom()

    waiting = af.submit(echo, af.submit(source))
    task = (await af.submit(tasks_by_name))["echo"]
    if how == "task":
        task.get_loop().call_soon_threadsafe(task.cancel)
    elif how == "instruction":
        assert waiting.cancel()
    else:
        gate.open()
    with pytest.raises(ValueError if how == "failed input" else af.InstructionCancelled):
        await waiting
    await af.submit(ended, task)
    gate.open()


async def test_asyncio_wait_takes_instructions(gate):
    slow, quick, bad = af.submit(gate, stream=af.Stream()), af.submit(int), af.submit(boom)
    done, pending = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
    assert (done, pending) == ({quick}, {slow})
    done, pending = await asyncio.wait([slow, bad], return_when=asyncio.FIRST_EXCEPTION)
    assert (done, pending) == ({bad}, {slow}) and isinstance(bad.exception(), ValueError)
    assert await asyncio.wait([slow], timeout=0.001) == (set(), {slow})
    assert not slow._node.waiters
    gate.open()
    assert [await each for each in asyncio.as_completed([slow])] == [None]


async def test_exception_and_cancelled_are_as_on_a_future(gate):
    held = gate.hold()
    cancelled, failed = af.submit(str, held), af.submit(boom)
    follower = af.submit(str, cancelled)
    with pytest.raises(asyncio.InvalidStateError):
        held.exception()
    cancelled.cancel()
    gate.open()
    await asyncio.wait([held, failed, follower])
    assert [each.cancelled() for each in (held, failed, cancelled, follower)] == [0, 0, 1, 1]
    assert held.exception() is None and "issued at" in failed.exception().__notes__[0]
    for kind in (asyncio.CancelledError, af.InstructionCancelled):
        with pytest.raises(kind):
            cancelled.exception()
    await af.drain()  # `exception` has seen the failure


async def test_a_callback_runs_on_the_loop_that_added_it_in_its_context(gate):
    variable, calls = contextvars.ContextVar("variable"), asyncio.Queue()
    held = gate.hold()

    def note(instruction):
        calls.put_nowait((instruction, asyncio.get_running_loop(), variable.get()))

    variable.set("adder")
    for callback in (note, boom, boom):
        held.add_done_callback(callback)
    assert (held.remove_done_callback(boom), held.remove_done_callback(boom)) == (2, 0)
    gate.open()
    assert await calls.get() == (held, asyncio.get_running_loop(), "adder")
    held.add_done_callback(note)
    assert calls.empty() and (await calls.get())[0] is held  # soon, and never at once


def test_removing_a_callback_compares_it_with_few_others(gate):
    compared = []

    class Callback:
        __hash__ = object.__hash__

        def __call__(self, _):
            raise AssertionError("it was removed")

        def __eq__(self, other):
            compared.append(other)
            return self is other

    held, callbacks = gate.hold(), [Callback() for _ in range(200)]
    for each in callbacks:
        held.add_done_callback(each)
    assert [held.remove_done_callback(each) for each in callbacks] == [1] * 200
    assert len(compared) < 1000


async def test_callbacks_need_not_be_hashable_and_are_freed_once_called(gate):
    @dataclasses.dataclass
    class Note:
        text: str

        def __call__(self, _):
            calls.put_nowait(self.text)

    held, calls, kept = gate.hold(), asyncio.Queue(), Note("kept")
    freed = asyncio.Event()
    weakref.finalize(kept, asyncio.get_running_loop().call_soon_threadsafe, freed.set)
    held.add_done_callback(Note("removed"))
    held.add_done_callback(kept)
    del kept
    assert held.remove_done_callback(Note("removed")) == 1
    gate.open()
    assert await calls.get() == "kept"
    await asyncio.wait_for(freed.wait(), LIMIT)


def test_with_no_loop_a_callback_runs_where_the_work_ends_and_cannot_end_the_stream(gate, capsys):
    stream, called = af.Stream(), threading.Event()
    held = gate.hold(stream=stream)
    held.add_done_callback(boom)
    held.add_done_callback(lambda _: called.set())
    gate.open()
    assert called.wait(LIMIT) and af.submit(int, stream=stream).result(LIMIT) == 0
    assert "ValueError: boom" in capsys.readouterr().err


def new_future(kind):
    if kind == "concurrent":
        return concurrent.futures.Future()
    return asyncio.get_running_loop().create_future()


@pytest.mark.parametrize("kind", ["asyncio", "concurrent"])
class TestFutures:
    async def test_in_reads_it_is_waited_for_and_bare_it_arrives_as_itself(self, kind):
        future = new_future(kind)
        bare = af.submit(lambda given: given, future)
        waiting = [af.submit(future.done, reads=reads) for reads in (future, [future])]
        assert await bare is future and not any(each.done() for each in waiting)
        future.set_result(None)
        assert await asyncio.gather(*waiting) == [True, True]

    async def test_after_gives_its_result_as_an_argument(self, kind):
        future = new_future(kind)
        total = af.submit(sum, [af.after(future), 1])
        future.set_result(2)
        assert await total == 3 and af.after(future).result(0) == 2

    async def test_its_failure_or_cancellation_reaches_what_depends_on_it(self, kind):
        failing, cancelled = new_future(kind), new_future(kind)
        first, second = af.submit(int, reads=[failing]), af.submit(str, af.after(cancelled))
        failing.set_exception(KeyError("lost"))
        cancelled.cancel()
        with pytest.raises(KeyError, match="lost"):
            await first
        with pytest.raises(af.InstructionCancelled):
            await second

    async def test_cancelling_the_instruction_or_its_scope_leaves_it_alone(self, kind):
        future = new_future(kind)
        assert af.after(future).cancel()
        with pytest.raises(TimeoutError):
            async with af.scope(timeout=0.001):
                af.submit(int, reads=[future])
        assert not future.done() and af.session().stats().pending == 0
        future.set_result(1)

    async def test_it_is_not_kept_alive_once_it_has_ended(self, kind):
        future = new_future(kind)
        instruction, gone = af.after(future), weakref.ref(future)
        future.set_result(1)
        del future
        assert await instruction == 1
        await asyncio.sleep(0)
        gc.collect()
        assert gone() is None


async def test_a_task_of_another_threads_loop_is_followed(gate):
    async def start():
        return [asyncio.create_task(asyncio.to_thread(gate, "far"))]

    (task,) = await af.submit(start)
    following = af.after(task)
    gate.open()
    assert await following == "far"


async def test_blocking_the_loop_of_a_needed_future_is_refused():
    future = asyncio.get_running_loop().create_future()
    waiting = af.submit(int, reads=[future])
    assert af.submit(int).result() == 0
    for wait in (waiting.result, af.synchronize):
        with pytest.raises(af.DeadlockError, match="await it instead"):
            wait()
    future.set_result(None)
    assert waiting.result() == 0  # though the loop has yet to run the future's callbacks


@pytest.mark.parametrize("ending", ["af.synchronize()", "asyncio.run(af.drain())", ""])
def test_a_future_whose_loop_has_gone_holds_nothing_up(ending):
    done = run_python(
        f"""
        async def main():
            return af.submit(print, "ran", reads=[asyncio.get_running_loop().create_future()])
        waiting = asyncio.run(main())
        try:
            {ending or "pass"}
        except af.InstructionCancelled:
            pass
        """
    )
    assert (done.returncode, done.stdout) == (0, "")


def test_after_names_what_it_cannot_follow():
    coroutine = echo(1)
    with pytest.raises(TypeError, match="make it a task first"):
        af.after(coroutine)
    coroutine.close()
    with pytest.raises(TypeError, match="writes takes tensors and resources"):
        af.submit(int, writes=[concurrent.futures.Future()])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_with_no_stream_named_a_plain_function_can_run_a_loop_of_its_own(device):
    def own_loop(_):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return asyncio.run(echo("inner"))

    assert await af.submit(own_loop, af.ones(1, device=device)) == "inner"
