import os
import signal
import sys
import tempfile
import zlib

import pytest

from tests.support import REAL_GPU, SIMULATOR_PATH, Gate

if not REAL_GPU:
    sys.path.insert(0, SIMULATOR_PATH)

# A shell starts a background job with SIGINT ignored, and child processes inherit that. Tests that
# send it need Python's usual handler here, which gives children the default too.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Containers often set this. A child's `print` would then write a line in pieces, between which
# another thread or process can write its own, and a missing flush would go unnoticed.
os.environ.pop("PYTHONUNBUFFERED", None)


def pytest_configure(config):
    """The suite's sessions are not to be found among the user's own, nor those among them."""
    folder = tempfile.TemporaryDirectory(prefix="aioflow-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["AIOFLOW_RUNTIME_DIR"] = folder.name


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture(autouse=True)
def no_races_on_the_simulated_gpu(request):
    """Each test gets an order of device work of its own, and must leave no unordered access."""
    simulator = sys.modules.get("cupy.simulator")
    if simulator:
        simulator.reseed(zlib.crc32(request.node.nodeid.encode()))
    yield
    if simulator := sys.modules.get("cupy.simulator"):
        races = list(simulator.races)
        simulator.races.clear()
        assert not races, "\n".join(map(str, races))
