"""These run on the simulator; those that need none of its controls also run on real GPUs."""

import pytest

import aioflow as af
from tests.support import REAL_GPU, Gate


@pytest.fixture(autouse=True)
def on_a_gpu(aioflow_session):
    af.configure(device="cuda")


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def simulator(cupy):
    if REAL_GPU:
        pytest.skip("needs the simulator's controls")
    cupy.simulator.reset(seed=0)  # with this seed, nothing runs until it must
    yield cupy.simulator
    cupy.simulator.set_memory_limit(4 << 30)


@pytest.fixture
def hold(simulator):
    """Launches a kernel that keeps `things` unfinished until the test releases it."""
    handles = []

    def hold(*things, stream=None):
        gate = Gate()
        gate.open()

        def launch():
            handles.append(simulator.hold())
            gate()

        stream = stream or (None if things else af.Stream("cuda"))
        instruction = af.submit(launch, writes=things, stream=stream, name="held")
        gate.wait_until_reached()
        return instruction, handles[-1].release

    yield hold
    for handle in handles:
        handle.release()
