import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.fused.references import torch
from tests.support import boom

pytestmark = pytest.mark.usefixtures("device")

SHAPES = [(3, 5), (), (0, 4), (4096,), (4097,), (2, 3, 4)]


def draw(shapes, seed, dtype=np.float64):
    random = np.random.default_rng(seed)
    return [np.asarray(random.normal(size=shape), dtype) for shape in shapes]


def zeros_like(params):
    return [af.zeros_like(each) for each in params]


def sgd(params, **options):
    momenta = zeros_like(params)
    return lambda grads, step, lr: af.fused.sgd_step(params, grads, momenta, lr=lr, **options)


def adamw(params, **options):
    state = zeros_like(params), zeros_like(params)
    return lambda grads, **now: af.fused.adamw_step(params, grads, *state, **now, **options)


THEIRS = {sgd: torch.optim.SGD, adamw: torch.optim.AdamW}


def follow_torch(rule, options, params, *, wrap=lambda number: number, steps=4):
    theirs = [torch.tensor(each.numpy(), dtype=torch.float64) for each in params]
    ours, optimizer = rule(params, **options), THEIRS[rule](theirs, **options)
    for step in range(1, steps + 1):
        grads = [draw([each.shape], step + i, each.dtype)[0] for i, each in enumerate(params)]
        ours([af.asarray(each) for each in grads], step=wrap(step), lr=wrap(0.125 / step))
        optimizer.param_groups[0]["lr"] = 0.125 / step
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
    for found, expected in zip(params, theirs, strict=True):
        assert_close(found, expected.numpy(), atol=5e-3 if found.dtype == af.float16 else None)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (sgd, {}),
        (sgd, {"weight_decay": 0.1}),
        (sgd, {"momentum": 0.9}),
        (sgd, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        (adamw, {}),
        (adamw, {"betas": (0.5, 0.0), "eps": 0.1, "weight_decay": 0}),
    ],
)
def test_steps_follow_torch_optim(rule, options):
    follow_torch(rule, options, [af.asarray(each) for each in draw(SHAPES, 0)])


@pytest.mark.parametrize(("rule", "options"), [(sgd, {"momentum": 0.9}), (adamw, {"eps": 0.01})])
def test_mixed_dtypes_with_a_rate_and_a_step_that_are_tensors(rule, options):
    params = [af.asarray(draw([(50,)], 0, dtype)[0]) for dtype in ("f2", "f4", "f8", "f4")]
    follow_torch(rule, options, params, wrap=af.asarray)


def test_more_tensors_than_one_kernel_takes_and_one_that_spans_the_cores(device):
    shapes = [(length % 7 + 1,) for length in range(104)] + [
        (1_100_001 if device == "cpu" else 9001,)
    ]
    follow_torch(adamw, {}, [af.asarray(each) for each in draw(shapes, 0, np.float32)], steps=1)


def test_views_are_updated_in_their_base():
    flat, square, cube = (af.asarray(each) for each in draw([(30,), (6, 6), (2, 3, 4)], 0))
    untouched = square[1::2].numpy()
    params = [flat[:10], af.reshape(flat[10:], (4, 5)), square[::2, ::-1], cube.T]
    follow_torch(adamw, {}, params)
    assert_close(square[1::2], untouched)
    follow_torch(sgd, {"momentum": 0.5}, params)


def test_a_step_keeps_program_order(gate):
    param, grad, rate = af.ones(3), af.ones(3), af.asarray(0.5)
    gate.hold(grad)
    before = param + grad
    af.fused.sgd_step(iter([param]), (grad,), lr=rate)
    rate *= 100
    grad *= 100
    gate.open()
    assert (before.numpy().tolist(), param.numpy().tolist()) == ([2] * 3, [0.5] * 3)


def test_a_failed_gradient_spoils_the_params():
    param, grad = af.ones(3), af.ones(3)
    af.submit(boom, writes=[grad])
    af.fused.sgd_step([param], [grad], lr=0.1)
    with pytest.raises(ValueError, match="boom"):
        param.numpy()


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="sgd_step: operands are on cpu and cuda:0"):
        af.fused.sgd_step([af.ones(3, device="cpu")], [af.ones(3, device="cuda")], lr=0.1)


def test_a_step_count_that_was_never_advanced_fails_on_the_cpu():
    param, *others = ([af.ones(3, device="cpu")] for _ in range(4))
    af.fused.adamw_step(param, *others, step=af.asarray(0, device="cpu"))
    with pytest.raises(ValueError, match="step must be at least 1"):
        param[0].numpy()


def test_no_params_is_no_work():
    issued = af.session().stats().issued
    af.fused.adamw_step([], [], [], [], step=1)
    assert af.session().stats().issued == issued


def test_bad_input_raises_at_issue_and_changes_nothing():
    p, g, m, v = (af.ones(3, dtype=af.float32) for _ in range(4))
    whole = af.ones(3, dtype=af.int32)
    good = {"params": [p], "grads": [g], "exp_avgs": [m], "exp_avg_sqs": [v], "step": 1}
    for change, message in [
        ({"params": p}, "params must be a list of tensors, not Tensor"),
        ({"params": {"w": p}}, "params must be a list of tensors, not dict"),
        ({"grads": []}, "1 params, but 0 grads"),
        ({"grads": [None]}, r"grads\[0\] must be a tensor, not NoneType"),
        ({"grads": [g[:2]]}, r"grads\[0\] has shape \(2,\), but params\[0\] has \(3,\)"),
        ({"exp_avgs": [whole]}, r"exp_avgs\[0\] has dtype int32"),
        ({key: [+whole] for key in good if key != "step"}, "not defined for int32"),
        ({"exp_avg_sqs": [m[:]]}, "a tensor is twice among"),
        ({"params": [af.broadcast_to(p[0], (3,))]}, "read-only"),
        ({"step": 0}, "step must be at least 1"),
        ({"lr": -1}, "lr must be at least 0"),
        ({"lr": g}, "lr must be a number or a 0-d tensor"),
        ({"lr": af.asarray(1j), "step": af.asarray(1)}, "lr must be real"),
        ({"betas": (0.9, 1)}, r"betas\[1\] must be at least 0 and below 1"),
        ({"betas": 0.9}, "betas must be a pair"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"adamw_step: .*{message}"):
            af.fused.adamw_step(**good | change)
    with pytest.raises(ValueError, match="momentum needs momenta"):
        af.fused.sgd_step([p], [g], lr=0.1, momentum=0.9)
    with pytest.raises(ValueError, match="nesterov needs a momentum"):
        af.fused.sgd_step([p], [g], [m], lr=0.1, nesterov=True)
    assert_close(af.stack([p, m, v]), np.ones((3, 3)))
