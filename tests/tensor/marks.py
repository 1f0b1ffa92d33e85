"""Which devices a file's tests run on. Without a mark, they run on every device present."""

import pytest

from aioflow import devices

_NAMES = [device.name for device in devices.present()]

# All GPUs run the same code. The last is the stricter test, since no thread starts on it.
on_cpu_and_one_gpu = pytest.mark.parametrize(
    "aioflow_device", sorted({_NAMES[0], _NAMES[-1]}), indirect=True
)
