import asyncio
import collections
import contextvars
import functools
import gc
import threading
import weakref

import numpy as np
import pytest
import uvloop

import aioflow as af
from tests.support import LIMIT, run_python


async def double(value):
    await asyncio.sleep(0)
    return 2 * value


async def test_coroutines_and_a_named_streams_functions_run_on_a_uvloop_thread():
    def where():
        return threading.current_thread(), asyncio.get_running_loop()

    async def where_async():
        return where()

    named = af.Stream()
    for function, stream in ((where, named), (where_async, None), (lambda: where_async(), None)):
        thread, loop = await af.submit(function, stream=stream)
        assert thread is not threading.current_thread()
        assert isinstance(loop, uvloop.Loop)


async def test_an_instruction_works_with_asyncio_combinators():
    one = af.submit(double, 1)
    assert await asyncio.gather(one, one, af.submit(double, one)) == [2, 2, 4]
    assert await asyncio.wait_for(one, LIMIT) == 2
    async with asyncio.TaskGroup() as group:
        task = group.create_task(af.submit(double, 4).wait())
    assert task.result() == 8


def test_one_instruction_is_awaited_from_several_loops_at_once_and_after(gate):
    held, results = af.submit(gate, "value"), []
    all_waiting = threading.Barrier(5)

    async def wait():
        task = asyncio.ensure_future(held)
        await asyncio.sleep(0)
        all_waiting.wait(LIMIT)
        results.append(await task)

    threads = [
        threading.Thread(target=run, args=(wait(),)) for run in [asyncio.run, uvloop.run] * 2
    ]
    for thread in threads:
        thread.start()
    all_waiting.wait(LIMIT)
    gate.open()
    for thread in threads:
        thread.join()
    assert [*results, asyncio.run(held.wait())] == ["value"] * 5


def test_a_waiter_whose_loop_has_closed_harms_nothing(gate):
    held = af.submit(gate, 1)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(held.wait(), 0.001))
    gate.open()
    assert held.result() == 1


def test_result_times_out_and_the_work_goes_on(gate):
    held = af.submit(gate, 3)
    with pytest.raises(TimeoutError, match="Gate did not finish"):
        held.result(timeout=0.001)
    assert not held.done()
    gate.open()
    assert held.result() == 3


def test_context_variables_go_in_and_do_not_come_back():
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    af.submit(variable.set, "instruction").result()
    assert af.submit(variable.get).result() == variable.get() == "caller"


def test_tensors_and_instructions_are_found_in_containers(gate):
    Pair = collections.namedtuple("Pair", "left right")
    late, tensor = af.submit(gate, 5), af.asarray([1, 2])
    nested = {"a": [late, (tensor,)], "b": Pair(late, 0), "c": collections.OrderedDict(k=late)}
    call = af.submit(functools.partial(lambda x, *, key: (x, key), key=[late]), nested)
    gate.open()
    got, key = call.result()
    assert key == [5]
    assert got["a"][0] == got["b"].left == 5
    assert type(got["a"][1][0]) is np.ndarray
    assert got["c"] == {"k": 5} and type(got["c"]) is collections.OrderedDict
    assert nested["a"][0] is late


def test_an_instruction_among_plain_arguments(gate):
    file, late = af.Resource("file"), af.submit(gate, 7)
    declared = [file]
    calls = [af.submit(divmod, late, 2), af.submit(divmod, 15, late, writes=declared)]
    declared.clear()
    after = af.submit(calls[1].done, reads=(file,))
    gate.open()
    assert [each.result() for each in (*calls, after)] == [(3, 1), (2, 1), True]


def test_many_instruction_arguments():
    parts = [af.submit(int, n) for n in range(30)]
    assert af.submit(lambda *values: sum(values), *parts, 1).result() == 436


def test_a_plain_container_is_passed_as_itself_even_with_a_cycle():
    items = []
    items.append(items)
    af.submit(list.append, items, 1).result()
    assert items[1] == 1


def test_a_tensor_is_read_only_unless_it_is_in_writes():
    tensor = af.zeros(2)
    with pytest.raises(ValueError, match="read-only"):
        af.submit(np.ndarray.fill, tensor, 1).result()
    af.submit(np.ndarray.fill, tensor[1:], 7, writes=[tensor])
    assert tensor.numpy().tolist() == [0, 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: af.submit(3), "must be callable"),
        (lambda: af.submit(double(1)), "pass the function"),
        (lambda: af.submit(int, reads=["file"]), "let an af.Resource stand for it"),
        (lambda: af.submit(int, writes=[np.ones(2)]), "writes takes tensors and resources"),
        (lambda: af.submit(int, stream="cpu"), "must be an af.Stream"),
        (lambda: af.submit(int, name=3), "name must be a string"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_finished_instruction_keeps_only_its_result():
    class Thing:
        pass

    argument, local = Thing(), Thing()
    references = [weakref.ref(argument), weakref.ref(local)]

    def issue(argument, local):
        return af.submit(id, argument)

    gc.disable()
    try:
        instruction = issue(argument, local)
        instruction.result()
        del argument, local
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_blocking_mode_finishes_each_instruction_at_issue():
    done = run_python(
        """
        stream = af.Stream()
        assert af.submit(time.sleep, 0.05).done()
        assert af.submit(lambda: 1 / 0).done()
        nested = af.submit(lambda: af.submit(int, stream=stream), stream=stream).result()
        assert nested.result() == 0
        assert "pending" not in repr(af.ones(1_000_000) + 1)
        """,
        env={"AIOFLOW_BLOCKING": "1"},
    )
    assert done.returncode == 0, done.stderr


def test_import_starts_no_thread_and_loads_nothing_heavy():
    done = run_python(
        """
        heavy = {"cupy", "mpi4py", "torch", "typer", "rich", "ruamel", "pytest"} & set(sys.modules)
        print(threading.active_count(), sorted(heavy), signal.getsignal(signal.SIGTERM))
        """
    )
    assert done.stdout == "1 [] 0\n"
