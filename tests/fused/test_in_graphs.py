import re

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.fused.references import random_boxes


def new_step(targets, traces):
    """All three families: boxes are scaled by SGD and shifted by AdamW, towards `targets`."""
    scale, shift = af.ones(4), af.zeros(4)
    momentum, *averages = ([af.zeros(4)] for _ in range(3))
    count = af.asarray(0)

    def step(anchors, lr):
        traces.append(lr)
        boxes = anchors * scale + shift
        cells = af.fused.target_offsets(targets[:, :2] + 3, 3 - targets[:, :2], 0.5)
        weights = -af.mean(af.astype(cells, af.float64), axis=0) / len(boxes)
        _, grad, _ = af.fused.ciou_with_grad(boxes, targets, grad=weights)
        count[...] += 1
        af.fused.sgd_step([scale], [af.sum(grad * anchors, axis=0)], momentum, lr=lr, momentum=0.5)
        af.fused.adamw_step([shift], [af.sum(grad, axis=0)], *averages, step=count, lr=lr)
        return 1 - af.mean(af.fused.ciou(boxes, targets))

    return step, scale, shift


@pytest.mark.parametrize(
    ("device", "rows"), [("cpu", 30), ("cpu", 1100), ("cuda", 30)], indirect=["device"]
)
def test_a_graph_trains_as_eager_code_does_and_is_traced_once(device, rows):
    anchors = af.asarray(random_boxes(rows)[0])
    targets, traces = anchors * 1.3 + 0.4, []
    eager, *expected = new_step(targets, [])
    step, *found = new_step(targets, traces)
    rates = [af.asarray(rate) for rate in np.linspace(0.1, 0.01, 8)]
    with af.graph(step) as graph:
        losses = af.stack([graph(anchors, rate) for rate in rates])
    assert_close(losses, af.stack([eager(anchors, rate) for rate in rates]))
    assert_close(af.stack(found), af.stack(expected))
    assert len(traces) == 1 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("native", [False, True])
def test_a_step_that_a_graph_takes_apart_stays_quiet_and_checked(aioflow_session, native):
    def new_step():
        param, momentum = af.ones(3, dtype=af.float32), af.zeros(3, dtype=af.float32)

        def step(grad, lr):
            options = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
            af.fused.sgd_step([param], [grad], [momentum], lr=lr, **options)
            return param

        return step

    af.configure(native=native)
    grad, lr = af.asarray([1.0, -2.0, np.inf], dtype=af.float32), af.asarray(0.1)
    graph, eager = af.graph(new_step()), new_step()
    graph.warmup(grad, lr)
    for _ in range(2):
        np.testing.assert_allclose(graph(grad, lr).numpy(), eager(grad, lr).numpy(), rtol=1e-6)
    assert "fused" in graph.explain()
    assert set(re.findall(r"\((\S+\.py):\d+\)", graph.explain())) == {"test_in_graphs.py"}
    with pytest.raises(ValueError, match="lr must be at least 0"):
        graph(grad, -lr).numpy()
