import numpy as np
import pytest

import aioflow as af
from tests.fused import references
from tests.fused.references import torch

pytestmark = pytest.mark.usefixtures("device")

EDGES = [0, -0.0, 1, 1.3, 1.5, 2, 2.25, -1.75, -0.25, 0.25, 2049, 6e4, np.nan, np.inf, -np.inf]


def check(found, gxy, gxi, g):
    expected = references.target_offsets(torch.tensor(gxy.copy()), torch.tensor(gxi.copy()), g)
    np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_it_equals_torch_on_every_kind_of_value(dtype):
    edges = np.array(EDGES, dtype)
    values = [edges, np.nextafter(edges, dtype(9)), np.nextafter(edges, dtype(-9))]
    values.append(np.random.default_rng(0).uniform(-3, 20, 5001).astype(dtype))
    gxy = np.stack([np.concatenate(values), np.concatenate(values[::-1])], axis=1)
    # The third is above 0.25 only until it is rounded to float16.
    for g in (0.5, 0.3, 0.25001, 0, 1, 2, -1):
        with np.errstate(all="raise"):
            found = af.fused.target_offsets(af.asarray(gxy), af.asarray(gxy[::-1]), g)
            few = af.fused.target_offsets(af.asarray(gxy[:99]), af.asarray(gxy[-99:]), g)
        check(found, gxy, gxy[::-1], g)
        check(few, gxy[:99], gxy[-99:], g)


@pytest.mark.parametrize("rows", [0, 1, 257, 70_001])
def test_any_length_and_any_strides(rows):
    table = np.random.default_rng(rows).uniform(0, 9, (2 * rows, 6)).astype(np.float32)
    tensor = af.asarray(table)
    for first, second in [(np.s_[::2, 2:4], np.s_[::-2, ::-3]), (np.s_[:rows, :2],) * 2]:
        found = af.fused.target_offsets(tensor[first], tensor[second], 0.5)
        assert found.shape == (5, rows)
        check(found, table[first], table[second], 0.5)


def test_it_does_not_wait_for_a_shape_that_depends_on_data(gate):
    table = np.random.default_rng(0).uniform(0, 9, (50, 2))
    tensor = af.asarray(table)
    gate.hold(tensor)
    kept = tensor[tensor[:, 0] > 4]
    found = af.fused.target_offsets(kept, 9 - kept, 0.5)
    gate.open()
    check(found, table[table[:, 0] > 4], 9 - table[table[:, 0] > 4], 0.5)


@pytest.mark.parametrize("shapes", [[(3, 2), (4, 2)], [(3, 3)] * 2, [(2,)] * 2, [(1, 3, 2)] * 2])
def test_other_shapes_raise_at_issue(shapes):
    with pytest.raises(ValueError, match=r"target_offsets: expected .* \[n, 2\]"):
        af.fused.target_offsets(*map(af.ones, shapes), 0.5)


def test_other_types_raise_at_issue():
    single, double, whole = (af.ones((3, 2), dtype=t) for t in (af.float32, af.float64, af.int32))
    with pytest.raises(TypeError, match="target_offsets: not defined for float32 and float64"):
        af.fused.target_offsets(single, double, 0.5)
    with pytest.raises(TypeError, match="not defined for int32"):
        af.fused.target_offsets(whole, whole, 0.5)
    with pytest.raises(TypeError, match="g must be a number, not str"):
        af.fused.target_offsets(single, single, "0.5")
    with pytest.raises((TypeError, ValueError), match="target_offsets: "):
        af.fused.target_offsets(single, 2.0, 0.5)
