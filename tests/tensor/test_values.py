import asyncio
import copy

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu


@pytest.mark.parametrize("size", [3, 200_000])
async def test_values_going_in_and_out_are_snapshots(size):
    source = np.ones(size)
    tensor = af.asarray(source)
    source += 1
    value = await tensor
    tensor += 5
    await tensor.ready()
    assert set(value) == {1}
    value[:] = 0
    assert set(tensor.numpy()) == {6}


async def test_an_await_sees_no_later_write(gate):
    tensor = af.zeros(2)
    gate.hold(tensor)
    early = asyncio.ensure_future(tensor)
    await asyncio.sleep(0)
    tensor += 1
    gate.open()
    first, second, third = await asyncio.gather(early, tensor, asyncio.wait_for(tensor, 30))
    assert [first[0], second[0], third[0]] == [0, 1, 1]


@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, 1::2], np.s_[:0], np.s_[1, 1, ...]])
def test_copy_false_shares_the_callers_memory(view):
    array = np.arange(12.0).reshape(3, 4)
    expected = array.copy()
    tensor = af.asarray(array[view], copy=False, device="cpu")
    tensor += 100
    expected[view] += 100
    assert_close(tensor.T, expected[view].T)
    af.synchronize()
    assert_close(array, expected)


def test_copy_false_refuses_what_needs_a_copy():
    for data, options in [([1], {}), (np.ones(1), {"dtype": "f4"}), (np.ones(1, ">f8"), {})]:
        with pytest.raises(ValueError, match="copy=False"):
            af.asarray(data, copy=False, **options)
    with pytest.raises(ValueError, match="read-only"):
        af.asarray(np.broadcast_to(1.0, 3), copy=False, device="cpu")[0] = 1
    assert af.asarray(np.ones(1, ">f8")).dtype == af.float64


def test_python_protocols():
    tensor = af.asarray([[1, 2], [3, 4]])
    duplicate = copy.deepcopy(tensor)
    tensor @= tensor
    assert [int(each) for row in tensor for each in row] == [7, 10, 15, 22]
    assert (len(duplicate), float(duplicate[1, 1]), "abc"[duplicate[0, 0]]) == (2, 4.0, "b")
    assert 3 in duplicate and 5 not in duplicate and f"{af.round(2.5):.1f}" == "2.0"
    assert len({tensor, tensor, duplicate}) == 2
    assert isinstance(np.exp(tensor), af.Tensor) and np.sum(duplicate) == 10


def test_repr_never_waits(gate):
    tensor = af.asarray([1, 2], device="cpu")
    assert repr(tensor) == "Tensor([1, 2], shape=(2,), dtype=int64, device='cpu')"
    gate.hold(tensor)
    assert repr(tensor).startswith("Tensor(<pending>, shape=(2,)")
    gate.open()


def test_dlpack_shares_memory_with_numpy():
    array = np.arange(4.0)
    tensor = af.from_dlpack(array)
    with af.Stream():
        tensor *= 2
    assert np.shares_memory(np.from_dlpack(tensor), array) and array[3] == 6
    assert_close(np.from_dlpack(af.ones(2) + 1, device="cpu"), [2, 2])


def test_seeded_numbers_do_not_depend_on_scheduling_or_device(aioflow_device):
    def draws(device):
        random = af.random.Generator(7)
        return [
            random.normal((300_000,), 2, 3, dtype=af.float32, device=device),
            random.uniform((2, 3), -1, 1, device=device),
            random.integers(0, 5, 100, device=device),
            random.permutation(50, device=device),
            random.permutation(50, device=device),
        ]

    af.configure(cores=1)
    expected = [each.numpy() for each in draws("cpu")]
    af.configure(cores=3)
    with af.Stream():
        for ours, theirs in zip(draws(aioflow_device), expected, strict=True):
            assert_close(ours, theirs, rtol=0, atol=0)
    normal, uniform, integers, first, second = expected
    assert abs(normal.mean() - 2) < 0.03 and abs(normal.std() - 3) < 0.03
    assert len(set(normal[:: 1 << 17])) == 3 and (abs(uniform) < 1).all()
    assert set(integers) == set(range(5))
    assert sorted(first) == list(range(50)) and list(first) != list(second)


def test_the_default_generator_can_be_seeded():
    af.random.seed(1)
    first = af.random.uniform(100_000, dtype=af.float16).numpy()
    af.random.seed(1)
    assert_close(af.random.uniform(100_000, dtype=af.float16), first, rtol=0, atol=0)
    assert first.max() < 1


async def test_a_value_is_handed_over_uncopied_only_if_nothing_else_can_see_it(gate):
    size = 100_000
    named, box = af.ones(size), [af.ones(size)]
    bound, view = af.ones(size).numpy, box[0][1:]
    values = [named.numpy(), await named, np.asarray(named), bound(), box[0].numpy(), await box[0]]
    values += [await named[...], box.pop().numpy()]
    box.append(af.ones(size))
    reader = af.submit(lambda array, _: float(array[-1]), box[0], af.submit(gate))
    values.append(await box.pop())
    for value in values:
        value[:] = 0
    gate.open()
    assert [each[-1] for each in (await named, bound(), await view)] == [1, 1, 1]
    assert await reader == 1
