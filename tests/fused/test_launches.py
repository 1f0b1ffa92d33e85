"""Each op is one instruction and one kernel, and NVRTC takes every form of that kernel."""

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cuda.kernels import Kernel
from tests.cuda.nvrtc import assert_compiles
from tests.support import REAL_GPU


def calls(dtype, tensors=3):
    points, boxes, one = (af.ones(shape, dtype=dtype) for shape in [(9, 2), (9, 4), ()])
    lists = [[af.ones((5, 3), dtype=dtype).T for _ in range(tensors)] for _ in range(4)]
    step = af.asarray(1)
    af.synchronize()
    return [
        lambda: af.fused.adamw_step(*lists, step=step, lr=one),
        lambda: af.fused.sgd_step(*lists[:2], lr=0.1),
        lambda: af.fused.sgd_step(*lists[:3], lr=one, momentum=0.9),
        lambda: af.fused.target_offsets(points, points[::-1], 0.5),
        lambda: af.fused.ciou(boxes, boxes),
        lambda: af.fused.ciou_with_grad(boxes, boxes),
        lambda: af.fused.ciou_with_grad(boxes, boxes, grad=one),
    ]


def test_each_is_one_instruction(device, aioflow_session):
    for call in calls(af.float32):
        issued = aioflow_session.stats().issued
        with af.Stream(device):
            call()
        assert aioflow_session.stats().issued == issued + 1


@pytest.mark.skipif(REAL_GPU, reason="needs the simulator's counts")
@pytest.mark.parametrize(
    ("dtype", "tensors"), [(np.float16, 3), (np.float32, 3), (np.float32, 100), (np.float64, 3)]
)
def test_each_is_one_kernel_that_nvrtc_compiles(aioflow_session, monkeypatch, dtype, tensors):
    from cupy import simulator

    af.configure(device="cuda")
    launched, launch = [], Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda *given: (launched.append(given[0]), launch(*given))
    )
    # Of the kernels for 100 tensors, AdamW's has the most parameters, and the rest add nothing.
    for call in calls(dtype, tensors)[: 1 if tensors == 100 else None]:
        before = simulator.counts.launches + simulator.counts.copies
        call()
        af.synchronize()
        assert simulator.counts.launches + simulator.counts.copies == before + 1
        assert_compiles(launched.pop())
