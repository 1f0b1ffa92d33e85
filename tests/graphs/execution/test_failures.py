"""A failure in a replay comes home as one in eager code does."""

import asyncio
import traceback

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.support import boom

pytestmark = pytest.mark.usefixtures("aioflow_session")

failing = af.op(boom, shape=lambda x: x)


def report_of(tensor, kind):
    with pytest.raises(kind) as caught:
        tensor.numpy()
    return "".join(traceback.format_exception(caught.value))


def spoilt(shape):
    tensor = failing(af.ones(shape))
    report_of(tensor, ValueError)
    return tensor


def test_an_error_names_the_traced_line_and_the_call(backend):
    @af.graph
    def function(x):
        broken = failing(x * 2)
        return broken + 1

    report_of(function(af.ones(2)), ValueError)
    second_call = function(af.ones(2))
    report = report_of(second_call, ValueError)
    assert "broken = failing(x * 2)" in report and "second_call = function(af.ones(2))" in report


@pytest.mark.parametrize("size", [4, 200_000])
@pytest.mark.parametrize("backend", ["numpy", "native"], indirect=True)
def test_errstate_holds_for_the_op_within_a_region(backend, size):
    def function(x):
        shifted = x - 1
        inverse = 1 / shifted
        return inverse * 2

    def strict(x):
        with np.errstate(divide="raise"):
            return function(x) + 1

    with np.errstate(divide="raise"):
        assert "inverse = 1 / shifted" in report_of(
            af.graph(function)(af.ones(size)), FloatingPointError
        )
    assert "inverse = 1 / shifted" in report_of(af.graph(strict)(af.ones(size)), FloatingPointError)


def test_a_failure_spoils_only_what_depends_on_it(backend):
    state, other = af.zeros(2), af.zeros(2)

    @af.graph
    def function(x):
        bad = failing(x)
        shared = x * 2
        state[...] += bad + shared
        other[...] += shared
        return bad - shared, shared + 1

    bad, good = function(af.ones(2))
    assert_close(af.stack([good, other]), [[3.0, 3.0], [2.0, 2.0]])
    assert "boom" in report_of(bad, ValueError) and "boom" in report_of(state, ValueError)


@pytest.mark.parametrize("size", [2, 140_000])
def test_a_spoilt_argument_spoils_only_its_readers_and_can_be_healed(backend, size):
    @af.graph
    def function(bad, x, overwritten):
        shared = x * 2
        overwritten[...] = shared
        return bad + shared, shared + 1

    size = 2 if backend == "cuda" else size
    healed = spoilt(size)
    bad, good = function(spoilt(size), af.ones(size), healed)
    assert "boom" in report_of(bad, ValueError)
    assert_close(af.stack([good, healed])[:, -1], [3.0, 2.0])
    assert_close(function(good, good, healed)[0][-1], 9.0)


def test_a_bad_index_fails_one_call_only():
    graph = af.graph(lambda x, rows: x[rows] * 2)
    bad, good = (graph(af.arange(3.0), af.asarray([row])) for row in (7, 2))
    assert "x[rows]" in report_of(bad, IndexError)
    assert_close(good, [4.0])


def test_a_failure_that_nobody_reads_is_raised_by_the_next_drain():
    af.graph(lambda x: (failing(x), x + 1))(af.ones(2))[1].numpy()
    with pytest.raises(ValueError, match="boom"):
        af.synchronize()


async def test_a_cancelled_first_call_does_not_harm_later_ones(gate):
    x, graph = af.ones(2), af.graph(lambda x: x + af.asarray([1.0, 2.0]))
    gate.hold(x)
    with pytest.raises(asyncio.CancelledError):
        async with af.scope():
            first = graph(x)
            raise asyncio.CancelledError
    gate.open()
    with pytest.raises(af.InstructionCancelled):
        await first
    assert_close(await graph(x), [2.0, 3.0])


@pytest.mark.parametrize("modes", [("ignore", "raise"), ("raise", "ignore")])
def test_a_repeated_op_keeps_its_own_errstate(modes):
    @af.graph
    def step(x):
        results = {}
        for mode in modes:
            with np.errstate(divide=mode):
                results[mode] = (1 / x).sum()
        return results

    results = step(af.zeros(2))
    with pytest.raises(FloatingPointError):
        results["raise"].item()
    assert results["ignore"].item() == np.inf
