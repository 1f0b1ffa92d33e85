import asyncio
import dataclasses
import traceback

import numpy as np
import pytest

import aioflow as af
from tests.support import boom


def printed(error):
    return "".join(traceback.format_exception(error))


def failure_of(thing):
    with pytest.raises(BaseException) as caught:
        thing.result() if isinstance(thing, af.Instruction) else thing.numpy()
    return caught.value


def issue_boom():
    return af.submit(boom)


def test_the_original_exception_carries_the_issuing_stack():
    error = failure_of(issue_boom())
    assert type(error) is ValueError and error.args == ("boom",)
    (note,) = error.__notes__
    assert note.index("failure_of(issue_boom())") < note.index("return af.submit(boom)")
    assert note.endswith("return af.submit(boom)") and "aioflow/" not in note


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("stream", [False, True])
def test_an_op_fails_the_same_way_wherever_it_runs(size, stream):
    ones, zeros = af.ones(size), af.zeros(size)
    with np.errstate(divide="raise"), af.Stream() if stream else np.errstate():
        for _ in range(2):  # the second takes the operators' shortcut
            quotient = ones / zeros
            error = failure_of(quotient + 1)
            assert type(error) is FloatingPointError
            assert error.__notes__[0].endswith("quotient = ones / zeros")


@pytest.mark.parametrize(("depth", "frames"), [(0, 0), (1, 1), (2, 2)])
def test_the_depth_is_an_option(depth, frames):
    af.configure(stack_depth=depth)
    assert "".join(getattr(failure_of(issue_boom()), "__notes__", [])).count("\n  File ") == frames


def test_awaiting_again_does_not_grow_the_report():
    failed = issue_boom()
    assert len({printed(failure_of(failed)) for _ in range(3)}) == 1


def test_a_failure_spoils_what_reads_its_outputs_and_nothing_else():
    written, read, ran, file = af.zeros(2), af.ones(2), [], af.Resource("file")
    af.submit(boom, read, writes=[written, file])
    dependant = af.submit(ran.append, written[:1])
    assert failure_of(dependant) is failure_of(written + 1)
    assert ran == []
    assert read.numpy().tolist() == [1, 1]
    assert af.submit(int, reads=[file]).result() == 0


def test_only_overwriting_whole_heals():
    tensor = af.zeros((2, 2))
    af.submit(boom, writes=[tensor])
    tensor += 1
    tensor[0] = 1
    af.submit(np.ndarray.fill, tensor, 1, writes=[tensor])
    assert type(failure_of(tensor)) is ValueError
    tensor.T[::-1] = 4
    assert tensor.numpy().tolist() == [[4, 4], [4, 4]]


def test_a_result_that_was_never_allocated_can_be_healed():
    spoilt = af.zeros(2)
    af.submit(boom, writes=[spoilt])
    result = spoilt * 2
    failure_of(result)
    result[...] = 3
    assert result.numpy().tolist() == [3, 3]


@pytest.mark.parametrize("kind", [StopIteration, GeneratorExit, asyncio.CancelledError])
async def test_exceptions_that_cannot_cross_an_await_are_wrapped(kind):
    def fail():
        raise kind

    with pytest.raises(af.InstructionError) as caught:
        await af.submit(fail)
    assert type(caught.value.__cause__) is kind


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_a_stream_survives_exit_exceptions(kind):
    stream = af.Stream()

    async def fail():
        raise kind

    assert type(failure_of(af.submit(fail, stream=stream))) is kind
    assert af.submit(int, stream=stream).result() == 0


def test_a_frozen_exception_keeps_its_type():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail():
        raise Frozen(3)

    error = failure_of(af.submit(fail))
    assert error == Frozen(3) and "af.submit(fail)" in printed(error)


async def test_drain_raises_each_unseen_failure_once():
    af.submit(str, issue_boom())
    af.submit({}.pop, "missing")
    with pytest.raises(ValueError) as caught:
        await af.drain()
    assert "KeyError: 'missing'" in printed(caught.value)
    await af.drain()


def test_a_flood_of_failures_is_tallied():
    for _ in range(50):
        af.submit(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="39 more of ZeroDivisionError"):
        af.synchronize()
    af.synchronize()


def test_a_seen_failure_is_not_raised_again():
    failure_of(af.submit(str, issue_boom()))
    af.synchronize()


async def test_drain_does_not_wait_for_later_work(gate):
    opened_first = asyncio.Event()
    first = af.submit(
        asyncio.run_coroutine_threadsafe(opened_first.wait(), asyncio.get_running_loop()).result
    )
    draining = asyncio.create_task(af.drain())
    await asyncio.sleep(0)
    later = gate.hold()
    opened_first.set()
    await draining
    assert first.done() and not later.done()
    gate.open()


@pytest.mark.parametrize("kind", [ValueError, af.InstructionCancelled])
async def test_a_function_skipped_for_a_known_failure_is_reported_anew(gate, kind):
    weights, saved = af.zeros(2), []
    update = af.submit(boom, gate.hold(), writes=[weights])
    if kind is af.InstructionCancelled:
        update.cancel()
    gate.open()
    assert type(failure_of(weights)) is kind
    with pytest.raises(kind, match=r"So 'append', issued at .*, did not run"):
        async with af.scope():
            af.submit(saved.append, weights + 1)
    await af.drain()
    assert saved == []


def test_an_instruction_that_dies_of_anothers_cancellation_is_reported(gate):
    cancelled = af.submit(str, gate.hold())
    cancelled.cancel()
    af.submit(cancelled.wait)
    gate.open()
    with pytest.raises(af.InstructionCancelled):
        af.synchronize()
