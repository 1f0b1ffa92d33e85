import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu


@af.op(shape=lambda x, *, axis: x[:axis] + x[axis + 1 :])
def spread(x, *, axis):
    """The range along an axis."""
    return x.max(axis=axis) - x.min(axis=axis)


@af.op
def positives(x):
    return x[x > 0]


def test_a_shape_rule_gives_the_shape_at_issue(gate, aioflow_device):
    tensor = af.asarray([[1.0, 5.0], [2.0, 3.0], [0.0, 0.0]])
    gate.hold(tensor)
    result = spread(tensor, axis=1)
    assert (result.shape, result.dtype, result.device) == ((3,), af.float64, aioflow_device)
    assert spread.__doc__ == "The range along an axis."
    gate.open()
    assert_close(result, [4, 1, 0])


def test_without_a_rule_further_work_still_does_not_wait(gate):
    tensor = af.asarray([-1, 2, 3])
    gate.hold(tensor)
    result = spread(positives(tensor)[::-1] * 2.0, axis=0)
    gate.open()
    assert (result.shape, result.dtype, result.item()) == ((), af.float64, 2)


def test_the_result_never_shares_memory_with_an_input_or_scratch_space():
    tensor, scratch = af.ones(3), []
    same = af.op(lambda x: x)(tensor)
    kept = af.op(lambda x: scratch.append(x * 2) or scratch[0])(tensor)
    same += kept
    kept += 1
    assert [each.numpy()[0] for each in (tensor, same, kept)] == [1, 3, 3]
    assert float(scratch[0][0]) == 2


@pytest.mark.parametrize(
    ("op", "kind", "message"),
    [
        (af.op(lambda x: x[:1], shape=lambda x: x), ValueError, r"returned shape \(1,\)"),
        (af.op(lambda x: x > 0, shape=lambda x: x), TypeError, "returned bool where float64"),
        (af.op(lambda x: None), TypeError, "returns one array"),
    ],
)
def test_a_wrong_result_fails_the_op(op, kind, message):
    result = op(af.ones(3))
    with pytest.raises(kind, match=message):
        result.numpy()


def test_a_host_array_is_taken_at_issue(gate):
    tensor, factors = af.ones(2), np.array([2.0, 3.0])
    gate.hold(tensor)
    result = af.op(lambda x, *, by: x * by)(tensor, by=factors)
    factors[:] = 0
    gate.open()
    assert_close(result, [2, 3])
