import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.fused import references
from tests.fused.references import random_boxes

pytestmark = pytest.mark.usefixtures("device")


def check(found, box1, box2, *options):
    for ours, theirs in zip(found, references.ciou_with_grad(box1, box2, *options), strict=True):
        assert ours.dtype == box1.dtype
        assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_value_and_gradients_equal_autograd(dtype):
    boxes = random_boxes(1000, dtype)
    tensors = [af.asarray(each) for each in boxes]
    found = af.fused.ciou_with_grad(*tensors)
    check(found, *boxes)
    assert_close(af.fused.ciou(*tensors), found[0])


def test_bfloat16_is_computed_as_float32_and_rounded():
    boxes = [af.asarray(each).astype(af.bfloat16) for each in random_boxes(20)]
    wide = af.fused.ciou_with_grad(*[each.astype(af.float32) for each in boxes])
    for ours, exact in zip(af.fused.ciou_with_grad(*boxes), wide, strict=True):
        assert ours.dtype == af.bfloat16
        assert ours.tobytes() == exact.astype(af.bfloat16).tobytes()


@pytest.mark.parametrize("rows", [0, 1, 40_001])
def test_any_length_strides_and_weights(rows):
    box1, box2 = random_boxes(rows)
    weights = np.linspace(-1, 2, rows)
    tensors = af.asarray(box1.T.copy()).T, af.asarray(box2[::-1].copy())[::-1]
    for ours, theirs in [
        (af.asarray(weights[::-1].copy())[::-1], weights),
        (weights, weights),
        (af.asarray(-0.5), -0.5),
        (3, 3.0),
    ]:
        check(af.fused.ciou_with_grad(*tensors, 0.01, grad=ours), box1, box2, theirs, 0.01)
    assert_close(af.fused.ciou(*tensors, 0.01), references.ciou_with_grad(box1, box2, 1, 0.01)[0])


def test_equal_and_touching_edges_split_the_gradient_as_autograd_does():
    box1, box2 = np.random.default_rng(0).integers(1, 5, (2, 2000, 4)).astype(np.float64)
    assert (box1 == box2).all(axis=1).any()
    check(af.fused.ciou_with_grad(af.asarray(box1), af.asarray(box2)), box1, box2)


def test_equal_boxes_give_one_in_single_precision():
    boxes = af.asarray(random_boxes(2000, np.float32)[0] * 100)
    value, *grads = af.fused.ciou_with_grad(boxes, boxes)
    assert_close(value, np.ones(2000))
    assert_close(af.stack(grads), np.zeros((2, 2000, 4)))


def test_flat_boxes_stay_finite_and_nan_spoils_only_its_row():
    box1 = np.array([[0, 0, 0, 0], [0, 0, 0, 0], [1, 1, 9, 0], [1, 1, 0, 2], *[[1, 1, 2, 2]] * 4])
    box2 = np.array([[0, 0, 0, 0], *[[1, 1, 2, 3]] * 7], np.float32)
    np.fill_diagonal(box2[4:], np.nan)
    with np.errstate(all="raise"):
        found = af.fused.ciou_with_grad(af.asarray(box1, dtype=af.float32), af.asarray(box2))
    assert all(np.isfinite(each.numpy()[:4]).all() for each in found)
    assert_close(
        found[0][1:], references.ciou_with_grad(np.add(box1, [0, 0, 0, 1e-9]), box2)[0][1:]
    )


def test_it_does_not_wait_for_a_shape_that_depends_on_data(gate):
    box1, box2 = random_boxes(40)
    kept = af.asarray(box1[:, 0] > 0)
    gate.hold(kept)
    tensors = af.asarray(box1)[kept], af.asarray(box2)[kept]
    found, value = af.fused.ciou_with_grad(*tensors), af.fused.ciou(*tensors)
    gate.open()
    check(found, box1[box1[:, 0] > 0], box2[box1[:, 0] > 0])
    assert_close(value, found[0])


@pytest.mark.parametrize("function", [af.fused.ciou, af.fused.ciou_with_grad])
def test_bad_input_raises_at_issue(function):
    boxes = af.ones((3, 4), dtype=af.float32)
    with pytest.raises(ValueError, match=rf"{function.__name__}: .*\(3, 4\) and \(2, 4\)"):
        function(boxes, boxes[:2])
    with pytest.raises(TypeError, match="not defined for float32 and float64"):
        function(boxes, af.ones((3, 4), dtype=af.float64))
    with pytest.raises(ValueError, match="eps must be at least 0 and finite, not nan"):
        function(boxes, boxes, float("nan"))


def test_bad_weights_raise_at_issue():
    boxes = af.ones((3, 4), dtype=af.float32)
    with pytest.raises(ValueError, match=r"grad must have shape \(\) or \(3,\), not \(4,\)"):
        af.fused.ciou_with_grad(boxes, boxes, grad=boxes[0])
    with pytest.raises(TypeError, match="float32 and float64"):
        af.fused.ciou_with_grad(boxes, boxes, grad=af.ones(3, dtype=af.float64))
