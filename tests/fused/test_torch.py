import numpy as np
import pytest

from aioflow.torch import fused
from tests.fused import references
from tests.fused.references import random_boxes, torch
from tests.support import REAL_GPU


def test_target_offsets_takes_views_that_need_gradients():
    table = (torch.rand(70_000, 6, generator=torch.manual_seed(0)) * 9).requires_grad_()
    for rows in (0, 300, 70_000):
        gxy, gxi = table[:rows, 2:4], table[:rows, ::3]
        found = fused.target_offsets(gxy, gxi, 0.5)
        assert torch.equal(found, references.target_offsets(gxy, gxi, 0.5))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", [torch.mean, torch.sum, lambda value: value.exp()[::2].sum()])
def test_autograd_goes_through_ciou(dtype, loss):
    raw, targets = map(torch.from_numpy, random_boxes(500, dtype))
    raw.requires_grad_()
    found, expected = [
        (value := each(raw * 2, targets), *torch.autograd.grad(loss(value), raw))
        for each in (fused.ciou, references.ciou)
    ]
    torch.testing.assert_close(found, expected)


def test_a_second_derivative_is_refused():
    boxes = torch.tensor(random_boxes(5), requires_grad=True)
    (grad,) = torch.autograd.grad((fused.ciou(*boxes) ** 2).sum(), boxes, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_model_trains_in_place_as_under_torch_optim(name):
    def new_model():
        torch.manual_seed(0)
        return torch.nn.Conv2d(3, 4, 2).double().to(memory_format=torch.channels_last)

    ours, theirs = new_model(), new_model()
    options = {"lr": 0.1} | ({"momentum": 0.9, "nesterov": True} if name == "SGD" else {})
    optimizer = getattr(torch.optim, name)(theirs.parameters(), **options)
    state = [[torch.zeros_like(each) for each in ours.parameters()] for _ in range(2)]
    for step in range(1, 4):
        batch = torch.randn(2, 3, 5, 5, dtype=torch.float64)
        for model in (ours, theirs):
            model.zero_grad()
            model(batch).square().mean().backward()
        optimizer.step()
        grads = [each.grad for each in ours.parameters()]
        if name == "SGD":
            fused.sgd_step(ours.parameters(), grads, state[0], **options)
        else:
            fused.adamw_step(ours.parameters(), grads, *state, step=torch.tensor(step), **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_autograd_notices_a_step_between_forward_and_backward():
    param = torch.ones(3, requires_grad=True)
    loss = (param * param).sum()
    fused.sgd_step([param], [torch.ones(3)], lr=0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_input_is_named():
    boxes = torch.ones(3, 4)
    for call, message in [
        (lambda: fused.ciou(boxes, boxes[:2]), r"ciou: expected .* \[n, 4\]"),
        (lambda: fused.ciou(boxes, boxes.double()), "float32 and float64"),
        (lambda: fused.ciou(boxes.bfloat16(), boxes), "not defined for torch.bfloat16"),
        (lambda: fused.ciou(boxes, boxes.numpy()), "expected a torch tensor, not numpy.ndarray"),
        (lambda: fused.ciou(boxes, boxes.to("meta")), "are on cpu and meta"),
        (lambda: fused.ciou(*[boxes.to("meta")] * 2), "on the CPU or a CUDA GPU, not meta"),
        (lambda: fused.sgd_step([boxes], [None], lr=1), r"grads\[0\] must be a tensor"),
        (lambda: fused.sgd_step([boxes], [boxes.to_sparse()], lr=1), "must be dense"),
        (lambda: fused.sgd_step([boxes.to_sparse()], [boxes], lr=1), "must be dense"),
        (lambda: fused.sgd_step([boxes] * 2, [boxes] * 2, lr=1), "twice"),
        (lambda: fused.sgd_step([boxes[0].expand(3, 4)], [boxes], lr=1), "expanded"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert boxes.eq(1).all()


@pytest.mark.skipif(REAL_GPU, reason="needs the simulator's controls")
def test_a_kernel_on_a_borrowed_stream_follows_its_work_with_no_wait():
    import cupy

    from aioflow import devices
    from aioflow.devices.cuda import external_stream
    from aioflow.fused import boxes

    host = random_boxes(30)
    theirs = cupy.cuda.Stream(non_blocking=True)
    with theirs:
        halves, out = cupy.asarray(host / 2), cupy.empty(30)
        held = cupy.simulator.hold()
        pair = halves * 2
    with external_stream.on_stream(0, theirs.ptr):
        value, box1, box2 = map(external_stream.borrow, (out, pair[0], pair[1]))
        boxes.CIOU.compute(devices.find("cuda"), value, box1, box2, eps=1e-7)
    held.release()
    np.testing.assert_allclose(out.get(theirs), references.ciou_with_grad(*host)[0])


@pytest.mark.skipif(not (REAL_GPU and torch.cuda.is_available()), reason="needs torch with CUDA")
def test_cuda_tensors_get_the_cpus_results_on_the_callers_stream():
    def results(device):
        raw, targets = (torch.from_numpy(each).to(device) for each in random_boxes(500, np.float32))
        raw.requires_grad_()
        value = fused.ciou(raw * 2, targets)
        (grad,) = torch.autograd.grad(value.sum(), raw)
        param, state = targets.clone(), [[torch.zeros_like(targets)] for _ in range(2)]
        fused.sgd_step([param], [targets * 3], lr=0.1)
        fused.adamw_step([param], [targets * 5], *state, step=1, lr=0.1)
        offsets = fused.target_offsets(targets[:, :2] * 9, targets[:, 2:] * 9, 0.5)
        return [each.cpu() for each in (value, grad, param, offsets)]

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-3, atol=1e-4)
