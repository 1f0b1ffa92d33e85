import random

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu


def random_key(rng, shape, fancy):
    key = []
    for length in shape[: rng.randint(0, len(shape))]:
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        choices = [slice(*ends, rng.choice([None, 2, -1, -2])), slice(None)]
        if length:
            choices.append(rng.randrange(-length, length))
        if fancy and length:
            choices += [np.array(rng.sample(range(length), 1) * 2), [[rng.randrange(length)]]]
        key += [None] * (rng.random() < 0.15) + [rng.choice(choices)]
    return (*key, ...) if rng.random() < 0.3 else tuple(key)


def random_view(rng, array):
    """A function that takes the same view with either namespace."""
    shape, ndim = array.shape, array.ndim
    key, axes = random_key(rng, shape, fancy=False), rng.sample(range(ndim), ndim)
    cut = rng.randint(0, ndim)
    merged = rng.choice([(*shape[:cut], int(np.prod(shape[cut:]))), (array.size, 1)])
    return rng.choice(
        [
            lambda xp, x: x[key if ... in key else (*key, ...)],
            lambda xp, x: xp.permute_dims(x, axes),
            lambda xp, x: xp.reshape(x, merged),
            lambda xp, x: xp.expand_dims(x, axis=cut),
            lambda xp, x: xp.flip(x) if ndim else x,
            lambda xp, x: xp.squeeze(x),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_share_memory_exactly_when_numpys_do(seed):
    rng = random.Random(seed)
    for _ in range(40):
        base = np.arange(120).reshape(2, 3, 4, 5)
        tensor = af.asarray(base)
        theirs, ours = base, tensor
        for _ in range(4):
            view = random_view(rng, theirs)
            theirs, ours = view(np, theirs), view(af, ours)
        assert_close(ours, theirs)
        theirs += 1000
        ours += 1000
        assert_close(tensor, base)


@pytest.mark.parametrize("seed", range(4))
def test_array_indices_gather_and_scatter_as_numpys_do(seed):
    rng = random.Random(seed)
    for _ in range(40):
        array = np.arange(60.0).reshape(3, 4, 5)
        tensor, key = af.asarray(array), random_key(rng, array.shape, fancy=True)
        assert tensor[key]._spec.shape == array[key].shape
        assert_close(tensor[key], array[key])
        tensor[key] += 100
        array[key] += 100
        assert_close(tensor, array)


def test_take_and_tensor_indices():
    array = np.arange(24).reshape(2, 3, 4)
    tensor, indices = af.asarray(array), af.asarray([1, 0, -1])
    for axis in (None, 0, 1, -1, -2):
        assert_close(af.take(tensor, indices, axis=axis), np.take(array, [1, 0, -1], axis=axis))
    picked = tensor[indices[0]]
    picked += 1
    assert_close(tensor, array)
    assert tensor[[]].shape == (0, 3, 4)


def test_a_position_out_of_bounds_is_an_error():
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        af.ones((2, 3))[:, [0, 5]].numpy()


def test_assignment_casts_broadcasts_and_handles_overlap(timing):
    array = np.arange(12).reshape(3, 4)
    tensor = af.asarray(array)
    for whole in (array, tensor):
        whole[1:] = whole[:-1]
        whole[0] = np.array([[9, 8, 7, 6]])
        whole[2, 1] = 2.9
        whole[whole > 7] = -1
        whole[:, ::-1] = whole
        whole[[2, 0, 1]] = whole
    assert_close(tensor, array)


def test_work_on_a_shape_that_depends_on_data_is_issued_at_once(gate):
    tensor = af.arange(10.0)
    gate.hold(tensor)
    picked = tensor[tensor > 3]
    column = af.reshape(picked, (-1, 2))[:, 0]
    column *= 10
    total = af.sum(picked + af.ones_like(picked))
    assert total.dtype == af.float64 and "shape=?" in repr(column)
    gate.open()
    assert (picked.shape, column.shape) == ((6,), (3,))
    assert_close(picked, [40, 5, 60, 7, 80, 9])
    assert total.item() == 207


def test_a_write_that_cannot_work_is_refused_and_spoils_nothing():
    tensor = af.ones(3, dtype=af.uint8)
    for key, value, kind in [(0, 300, OverflowError), (0, 1j, TypeError), ([9], 1, IndexError)]:
        with pytest.raises(kind):
            tensor[key] = value
    with pytest.raises(OverflowError):
        tensor += 300
    assert_close(af.clip(tensor, -1, 300), [1, 1, 1])
    assert af.take(tensor, 1).item() == 1


def test_a_masked_result_can_be_healed_and_a_bad_view_of_it_printed(gate):
    tensor = af.arange(4)
    gate.hold(tensor)
    picked = tensor[tensor > 1]
    beyond = picked[5, ...]
    gate.open()
    with pytest.raises(ZeroDivisionError):
        af.submit(lambda: 1 / 0, writes=[picked]).result()
    picked[...] = 7
    assert_close(picked, [7, 7])
    assert "out of bounds" in repr(beyond)
