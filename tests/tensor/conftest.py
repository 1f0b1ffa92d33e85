"""Every test here runs on each device present, unless it has a mark from `marks.py`."""

import numpy as np
import pytest

import aioflow as af


@pytest.fixture(autouse=True)
def on_each_device(aioflow_device):
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["ready", "queued"])
def timing(request, aioflow_device):
    """Tiny ops on the CPU take one path in the caller and another on a stream."""
    if request.param == "ready":
        yield
    else:
        with af.Stream(aioflow_device):
            yield
