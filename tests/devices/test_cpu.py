import random
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import aioflow as af
from aioflow.devices.cpu import memory
from aioflow.runtime import parallel_for
from aioflow.tensor.core import blockwise, fusion
from aioflow.testing import assert_close
from tests.support import LIMIT, Gate

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def four_cores(aioflow_session):
    af.configure(cores=4)


def address(tensor):
    return af.submit(lambda array: array.ctypes.data, tensor).result()


@pytest.mark.parametrize(
    ("left", "right"), [((700_001,), ()), ((3, 300_000), (3, 1)), ((1, 900, 700), (2, 1, 700))]
)
def test_split_elementwise_ops_equal_numpys_exactly(left, right):
    a, b = RNG.standard_normal(left), RNG.standard_normal(right)
    x, y = af.asarray(a), af.asarray(b)
    assert_close(af.where(x > y, x * y + x, 1.0), np.where(a > b, a * b + a, 1.0), rtol=0, atol=0)


def test_a_split_op_may_overlap_its_own_input():
    array = RNG.integers(0, 100, 1_000_000)
    tensor = af.asarray(array)
    for whole in (array, tensor):
        whole[1:] += whole[:-1]
        whole[...] = whole[::-1]
        whole -= whole[7]
    assert_close(tensor, array)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "all", "any"]
)
@pytest.mark.parametrize("shape", [(300_001, 3), (3, 300_001)])
def test_split_reductions(name, shape):
    floats = 1 + RNG.standard_normal(shape) * 1e-4
    for array in (floats, RNG.integers(0, 200, shape, np.uint8)):
        tensor = af.asarray(array)
        for axis in (None, 0, 1):
            for ours, theirs in [(tensor, array), (tensor.T, array.T)][: 1 + (array is floats)]:
                assert_close(
                    getattr(af, name)(ours, axis=axis), getattr(np, name)(theirs, axis=axis)
                )


def test_split_reductions_keep_nan_and_half_precision_rules():
    array = np.ones(1_000_000)
    array[[600_000, 900_000]] = np.nan
    assert af.argmax(af.asarray(array)).item() == 600_000
    assert np.isnan(af.max(af.asarray(array)).item())
    with np.errstate(over="ignore"):
        assert af.prod(af.clip(af.arange(1e6), max=2.0)).item() == 0
    assert af.mean(af.ones(1_000_000, dtype=af.float16)).item() == 1
    assert_close(af.var(af.arange(1e6), correction=1), np.arange(1e6).var(ddof=1))


def test_a_sum_rounds_the_same_on_any_number_of_cores():
    tensor, sums = af.asarray(RNG.standard_normal(3_000_000, np.float32)), set()
    for cores in (1, 2, 5):
        af.configure(cores=cores)
        sums.add(af.sum(tensor).item())
    assert len(sums) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((300, 200), (200, 500)),
        ((900,), (900, 1000)),
        ((1000, 900), (900,)),
        ((600_000,), (600_000,)),
        ((300,), (5, 300, 500)),
        ((6, 1, 100, 200), (3, 200, 90)),
        ((2, 150, 200), (200, 300)),
    ],
)
def test_tiled_matmul(left, right):
    a, b = RNG.standard_normal(left), RNG.standard_normal(right)
    assert_close(af.asarray(a) @ af.asarray(b), a @ b)
    assert_close(af.asarray(a.T).T @ af.asarray(b.T).T, a @ b)


def test_pieces_run_on_all_cores_at_once():
    together = threading.Barrier(4)
    af.submit(parallel_for, lambda _: together.wait(LIMIT), 4).result()
    assert af.session().stats().threads == 4


def test_a_split_op_takes_no_core_that_a_named_stream_is_using():
    gates, threads = [Gate() for _ in range(3)], set()
    for gate in gates:
        gate.hold()
    af.submit(parallel_for, lambda _: threads.add(threading.get_ident()), 50).result()
    assert len(threads) == 1 and af.session().stats().threads == 4
    for gate in gates:
        gate.open()


def test_blas_threads_are_shared_out_and_put_back(gate):
    def blas_threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    ones, before = af.ones((400, 400)), blas_threads()
    af.configure(cores=2)
    gate.hold()
    assert af.submit(blas_threads).result() == {1}
    gate.open()
    (ones @ ones).numpy()
    af.session().reset()
    assert blas_threads() == before
    assert af.submit(blas_threads).result() == {min(2, *before)}


def test_buffers_are_reused_but_not_while_anyone_holds_them():
    with af.Stream():  # what runs in the caller takes no memory from the cache
        tensor = af.ones(100_000)
        first, kept = address(tensor), af.submit(lambda array: array[5:], tensor).result()
        del tensor
        other = af.zeros(100_000)
        assert address(other) != first and kept[0] == 1
        del kept
        assert address(af.zeros(100_000)) == first


def test_the_cache_is_bounded():
    af.configure(cache_bytes="3MB")
    for size in range(100_000, 300_000, 20_000):
        with af.Stream():  # what runs in the caller takes no memory from the cache
            af.ones(size).numpy()
    assert 0 < memory.cache.cached_bytes <= 3_000_000


def test_a_temporary_is_overwritten_in_place_but_a_named_tensor_is_not(gate):
    source = af.ones(100_000)
    gate.hold(source)
    named = source + 1
    result = ((named * 2) * 3) * 4
    gate.open()
    af.synchronize()
    assert memory.cache.cached_bytes == 0  # no buffer was made and thrown away
    assert (named.numpy()[0], result.numpy()[0]) == (2, 48)


@pytest.fixture
def chain_lengths(monkeypatch):
    lengths, evaluate = [], fusion._evaluate
    monkeypatch.setattr(
        fusion, "_evaluate", lambda steps, out: (lengths.append(len(steps)), evaluate(steps, out))
    )
    return lengths


@pytest.mark.parametrize("shape", [(700_001,), (3, 250_000), (1000, 777)])
def test_a_queued_chain_runs_as_one_with_the_same_result(gate, chain_lengths, shape):
    def formula(xp, a, row):
        flags = xp.astype(xp.tanh(xp.maximum(a * row, -1)) > 0.5, xp.int8)
        return xp.where(flags * flags, a[::-1], 2.0) - row

    a, row = RNG.standard_normal(shape, np.float32), RNG.standard_normal(shape[-1])
    tensors = af.asarray(a), af.asarray(row)
    gate.hold(tensors[0])
    result = formula(af, *tensors)
    gate.open()
    assert_close(result, formula(np, a, row), rtol=0, atol=0)
    assert chain_lengths == [8]


def test_a_failure_in_a_chain_belongs_to_its_own_op(gate, chain_lengths):
    zeros = af.zeros(600_000)
    gate.hold(zeros)
    result = zeros * 2
    with np.errstate(divide="raise"):
        result = 1 / result
    result = result + 1
    gate.open()
    with pytest.raises(FloatingPointError, match="result = 1 / result"):
        result.numpy()
    assert chain_lengths[0] == 3


def test_a_chain_stops_at_a_result_that_someone_can_still_read(gate, chain_lengths):
    ones = af.ones(600_000)
    gate.hold(ones)
    named = (ones + 1) * 3
    result = (named + 1) * 2
    gate.open()
    assert (named.numpy()[-1], result.numpy()[-1], chain_lengths) == (6, 14, [2, 2])


async def test_the_value_of_a_temporary_is_not_copied():
    box = [af.ones(100_000), af.ones(100_000)]
    await af.drain()
    arrays = [tensor._buffer.array for tensor in box]
    second, first = await box.pop(), box.pop().numpy()
    assert first is arrays[0] and second is arrays[1]


def test_branches_join_the_expression_and_still_guard_their_inputs(gate, chain_lengths):
    def formula(xp, a, b, c):
        return xp.tanh(a * b + c) * a + (b - c) * xp.astype(a > c, xp.int8) * 0.5

    arrays = RNG.standard_normal((3, 600_000), np.float32)
    tensors, stream = [af.asarray(each) for each in arrays], af.Stream()
    gate.hold(stream=stream)
    with stream:
        result = formula(af, *tensors)
    with af.Stream():
        tensors[1][...] = 0
    gate.open()
    assert_close(result, formula(np, *arrays), rtol=0, atol=0)
    assert chain_lengths == [10]


@pytest.mark.parametrize("seed", range(12))
def test_random_expressions_equal_numpys(gate, monkeypatch, seed):
    monkeypatch.setattr(fusion, "FUSED_ELEMENTS", 1)
    monkeypatch.setattr(blockwise, "BLOCK_ELEMENTS", 7_500)

    def program(xp, values):
        rng = random.Random(seed)
        for _ in range(60):
            left, right = rng.choice(values), rng.choice(values)
            if rng.random() < 0.15:
                left += right[::-1]
                continue
            if len(values) > 4:  # an operand that nothing else holds can be fused away
                values[:] = [each for each in values if each is not left]
            formulas = [xp.add, xp.bitwise_xor, lambda x, y: xp.where(x > y, x[::-1] * 3, y - x)]
            values.append(rng.choice(formulas)(left, right))
            if len(values) > 5:
                del values[0]
        return values

    arrays = list(RNG.integers(0, 99, (4, 20_000)))
    tensors = [af.asarray(each) for each in arrays]
    gate.hold(*tensors)
    results = program(af, tensors)
    gate.open()
    assert_close(af.stack(results), np.stack(program(np, arrays)))
