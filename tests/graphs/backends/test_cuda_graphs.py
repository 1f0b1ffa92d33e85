"""On a GPU a step replays as a CUDA graph."""

import gc

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cuda.kernels import Kernel
from aioflow.graphs.backends import cuda_graphs, gpu
from aioflow.testing import assert_close
from tests.cuda.nvrtc import assert_compiles


def new_step():
    """Small products, fused regions and a fused optimizer."""
    rng = np.random.default_rng(0)
    first, second = (af.asarray(rng.normal(size=(4, 4))) for _ in range(2))

    def step(x, y):
        hidden = af.tanh(x @ first)
        error = hidden @ second - y
        back = (error @ second.T) * (1 - hidden * hidden)
        af.fused.sgd_step([first, second], [x.T @ back, hidden.T @ error], lr=0.01)
        return af.mean(error * error)

    return step


def losses(step, calls=6):
    batches = af.asarray(np.random.default_rng(1).normal(size=(calls, 2, 5, 4)))
    return af.stack([step(*batch) for batch in batches]).numpy()


def test_a_step_trains_as_in_eager_code(aioflow_session):
    af.configure(device="cuda")
    assert_close(losses(af.graph(new_step())), losses(new_step()))


def test_a_warm_call_is_one_graph_between_two_copies(simulator, monkeypatch):
    compiled, x = [], af.ones((5, 4))
    monkeypatch.setattr(Kernel, "compile", lambda kernel: compiled.append(kernel))
    graph = af.graph(new_step())
    graph.warmup(x, x)
    assert [each.name for each in compiled].count("copies") == 2 and len(compiled) > 5
    for kernel in compiled:
        assert_compiles(kernel)
    losses(graph)
    counts = simulator.counts
    launches, graph_launches, waits = counts.launches, counts.graph_launches, counts.device_syncs
    for _ in range(10):
        graph(x, x)
    af.synchronize()
    assert (counts.launches - launches, counts.graph_launches - graph_launches) == (20, 10)
    assert counts.captures == 1 and counts.device_syncs == waits
    del graph
    gc.collect()
    assert simulator.counts.graphs_alive == 0


def test_cublas_and_large_arguments_stay_outside(simulator, monkeypatch):
    monkeypatch.setattr(gpu, "_GENERATED_PRODUCTS", 0)
    monkeypatch.setattr(cuda_graphs, "_MOST_COPIED_BYTES", 64)

    def function(x):
        for _ in range(2):
            x = x @ af.concat([af.concat([af.tanh(x)[:2], x[2:]]).T[::-1] + 1])
        return x

    graph, x = af.graph(function), af.asarray(np.random.default_rng(0).normal(size=(4, 4)))
    for scale in range(4):
        assert_close(graph(x * scale), function(x * scale))
    assert simulator.counts.captures == 2


def test_what_an_op_allocates_while_captured_is_not_given_to_others(simulator):
    def function(x):
        for _ in range(3):
            x = (x[::-1] * 1.5).astype(af.complex64).real.astype(af.float64)
            for _ in range(5):
                x = af.concat([x[::-1] % 7.0])  # CuPy's remainder is mended with temporaries
        return x

    graph, x = af.graph(function), af.arange(4.0)
    bystanders = []
    for n in range(4):
        found = graph(x + n)
        with af.Stream("cuda"):
            bystanders += [af.full(4, 5.0) for _ in range(3)]
        assert_close(found, function(x + n))
    assert simulator.counts.graph_launches and af.all(af.stack(bystanders) == 5)


def test_a_capture_that_another_thread_ruins_is_tried_again(simulator, monkeypatch):
    import cupy

    launch, ruined = Kernel.launch, []

    def disturbed(kernel, *given):
        if cupy.cuda.get_current_stream().is_capturing() and not ruined:
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="capturing"):
                ruined.append(kernel)
                cupy.cuda.runtime.deviceSynchronize()
        launch(kernel, *given)

    monkeypatch.setattr(Kernel, "launch", disturbed)
    assert_close(losses(af.graph(new_step())), losses(new_step()))
    assert ruined and (simulator.counts.captures, simulator.counts.graph_launches) == (1, 4)


def test_each_stream_has_a_graph_and_memory_of_its_own(simulator):
    def function(x):
        for _ in range(6):
            x = af.concat([x[::-1] + 1])
        return x

    graph, streams, found = af.graph(function), [af.Stream("cuda"), af.Stream("cuda")], []
    for n in range(8):
        with streams[n % 2]:
            found.append(graph(af.full(2, float(n))))
    assert_close(af.stack(found)[:, 0], np.arange(8.0) + 6)
    assert simulator.counts.captures == 2
