import gc

import pytest

import aioflow as af
from aioflow.graphs.execution import tiering
from tests.support import REAL_GPU


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """These tests collect garbage often. Spare them walking all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, aioflow_session):
    af.configure(device=request.param)
    return request.param


@pytest.fixture(params=["numpy", "native", "cuda"])
def backend(request, aioflow_session, monkeypatch):
    """Each way to run a region. Native code takes over from the first call on."""
    if request.param == "native":
        pytest.importorskip("llvmlite")
        monkeypatch.setattr(tiering, "_LOADING_MICROSECONDS", 0)
        monkeypatch.setattr(tiering, "_MICROSECONDS_PER_NODE", 0)
    device = "cuda" if request.param == "cuda" else "cpu"
    af.configure(device=device, native=request.param == "native")
    return request.param


@pytest.fixture
def simulator(aioflow_session):
    if REAL_GPU:
        pytest.skip("needs the simulator's controls")
    from cupy import simulator

    af.configure(device="cuda")
    simulator.reset(seed=0)  # with this seed, nothing runs until it must
    return simulator
