"""What goes into a batched function and what comes out: arrays, tensors and exceptions."""

import asyncio
import dataclasses
import importlib
import traceback

import numpy as np
import pytest

import aioflow as af
from aioflow.serving import BatchError
from tests.serving.models import NEVER, outcomes, started
from tests.support import boom


def ask(function, items, **options):
    call = af.batched(function, max_size=len(items), max_wait=NEVER, **options)
    return started(*map(call, items))


def refuse_negatives(x):
    if (x < 0).any():
        raise ValueError("negative")


def checked(items):
    """A tensor that is still pending, and whose failure comes later."""
    x = af.asarray(np.array(items, float)[:, None])
    af.submit(refuse_negatives, x, writes=[x])
    return x * 2


async def checked_later(items):
    return checked(items)


RETURNS = {
    "tensor": checked,
    "tensor from a coroutine": checked_later,
    "list of tensors": lambda items: list(checked(items)),
    "array": lambda items: checked(items).numpy(),
    "generator": lambda items: (row for item in items for row in checked([item]).numpy()),
    "instruction": lambda items: af.submit(np.copy, checked(items)),
    "coroutine": lambda items: checked_later(items),
}


@pytest.mark.parametrize("function", RETURNS.values(), ids=RETURNS)
async def test_a_late_failure_is_retried_and_never_reported_again(function):
    first, bad, last = await outcomes(await ask(function, [1, -2, 3]))
    assert (np.asarray(first).tolist(), bad, np.asarray(last).tolist()) == ([2], ValueError, [6])
    await af.drain()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_tensors_arrive_as_they_are_and_rows_return_as_arrays(device):
    items = [af.full((3,), float(n), device=device) + 1 for n in range(4)]

    def total(batch):
        assert set(batch) == set(items)  # by identity
        return af.stack(batch) * 2

    rows = await outcomes(await ask(total, items))
    assert [row.tolist() for row in rows] == [[2.0 * n] * 3 for n in (1, 2, 3, 4)]


async def test_a_slow_or_spoilt_tensor_holds_up_only_its_own_caller(gate):
    slow, spoilt, fine = af.ones(2), af.ones(2), af.ones(2)
    gate.hold(slow)
    af.submit(boom, writes=[spoilt])
    call = af.batched(lambda items: [1] * len(items), max_wait=0, retry=False)
    waits, *rest = await started(call({"x": (slow,)}), call(spoilt), call(fine))
    assert await outcomes(rest) == [ValueError, 1]
    assert not waits.done()
    gate.open()
    assert await waits == 1


async def test_padding_keeps_a_graph_to_a_few_traces():
    traced = []

    @af.graph
    def model(x):
        traced.append(x.shape[0])
        return x * 2 + 1

    call = af.batched(
        lambda items: model(af.asarray(items)), max_size=8, max_wait=NEVER, pad_to=[1, 4]
    )
    for count in range(1, 9):
        tasks = await started(*map(call, range(count)))
        await af.drain()
        assert await outcomes(tasks) == [2 * n + 1 for n in range(count)]
    assert traced == [1, 4, 8]
    model.close()


@pytest.mark.parametrize("width", [2, 1 << 18])
async def test_a_reused_buffer_changes_no_earlier_answer(width):
    buffer = np.empty((2, width))

    def fill(items):
        buffer[:] = np.array(items)[:, None]
        return buffer

    call = af.batched(fill, max_size=2, max_wait=NEVER)
    rows = await asyncio.gather(*map(call, range(4)))
    assert [(row[0], row[-1]) for row in rows] == [(n, n) for n in range(4)]


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ([1], r"1 result\(s\); .* 2 item"),
        (np.zeros((3, 2)), "3 result"),
        (None, "None instead"),
        ("ab", "one str"),
        ({0: 1, 1: 2}, "one dict"),
        (np.array(1.0), "one numpy.ndarray"),
    ],
)
async def test_the_wrong_results_are_an_error_that_halves_do_not_hide(returned, said):
    for task in await ask(lambda items: returned, [1, 2]):
        with pytest.raises(BatchError, match=f"<lambda> returned {said}"):
            await task


async def test_failed_work_on_the_side_is_noted_or_left_for_a_drain():
    def logs(items):
        af.submit(boom, name="log")
        return [1 / item for item in items]

    (task,) = await ask(logs, [0])
    with pytest.raises(ZeroDivisionError, match=r"(?s)1 more failed in the same batch.*boom"):
        await task
    await af.drain()
    assert await outcomes(await ask(logs, [1])) == [1]
    with pytest.raises(ValueError, match="boom"):
        await af.drain()


class Odd(Exception):
    __slots__ = ("code",)

    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code, self.why = code, why


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: FileNotFoundError(2, "gone", "a.txt"), "filename"),
        (lambda: Odd(7, why="odd"), "code"),
        (lambda: Frozen(7), "code"),
        (lambda: ExceptionGroup("two", [ValueError(), KeyError()]), "exceptions"),
    ],
)
async def test_callers_that_fail_together_get_an_exception_each(make, field):
    original, cause = make(), KeyError("cause")

    def raises(items):
        raise original from cause

    tasks = await ask(raises, range(3), retry=False)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert len(set(map(id, errors))) == 3
    for error in errors:
        assert (type(error), str(error), error.__cause__) == (type(original), str(original), cause)
        assert getattr(error, field) == getattr(original, field)
    errors[0].__notes__.append("mine")
    assert "mine" not in errors[1].__notes__
    first, second, third = (traceback.extract_tb(error.__traceback__) for error in errors)
    assert first == second == third and first[-1].name == "raises"


class Stop(BaseException):
    pass


@pytest.mark.parametrize(
    ("raised", "arrives"),
    [(asyncio.CancelledError, af.InstructionError), (StopIteration, RuntimeError), (Stop, Stop)],
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_exceptions_that_would_end_a_task(raised, arrives, is_async):
    def plain(items):
        if 0 in items:
            raise raised
        return items

    async def later(items):
        return plain(items)

    call = af.batched(later if is_async else plain, max_size=1)
    failed, answered = await outcomes(await started(call(0), call(1)))
    assert issubclass(failed, arrives) and answered == 1
    await af.drain()


async def test_a_generator_that_yields_one_list_a_step_is_pointed_to_streaming():
    def steps(items):
        for step in range(2):
            yield [item + step for item in items]

    with pytest.warns(RuntimeWarning, match=r"steps yields lists.*@af\.streaming") as caught:
        assert await outcomes(await ask(steps, [10, 20])) == [[10, 20], [11, 21]]
    assert caught[0].filename == __file__
    for task in await ask(steps, [10, 20, 30]):
        with pytest.raises(BatchError, match=r"@af\.streaming"):
            await task
    pairs = await ask(lambda items: ([item, item] for item in items), [1, 2, 3])
    assert await outcomes(pairs) == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("shape", [(1,), (1, 2)])
@pytest.mark.parametrize("library", ["numpy", "aioflow", "torch"])
async def test_results_outlast_the_reuse_of_an_output_buffer(library, shape):
    buffer = importlib.import_module(library).zeros(shape)

    @af.batched(max_size=1)
    def fill(items):
        buffer[...] = items[0]
        return buffer

    rows = await asyncio.gather(*map(fill, (1, 2, 3)))
    assert [float(row.max()) for row in rows] == [1, 2, 3]


@pytest.mark.parametrize("library", ["numpy", "aioflow", "torch"])
async def test_emitted_arrays_outlast_later_steps(library):
    buffer = importlib.import_module(library).zeros(1)

    @af.streaming
    def count(active):
        for number in range(3):
            buffer[0] = number
            active[0].emit({"total": buffer})
        active[0].finish()

    assert [each["total"].item() async for each in count(None)] == [0, 1, 2]
