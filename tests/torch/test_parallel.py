import copy

import pytest
import torch

from aioflow.torch import DistributedDataParallel
from tests.dist.ranks import play
from tests.torch import training


@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_beside_torchs_own(transport):
    """Three ranks are the fewest that leave one out of a group of two."""
    play(3, training, transport=transport)


def test_in_a_single_process_it_changes_nothing():
    module, x = training.Branches(), training.batch()
    plain, model = copy.deepcopy(module), DistributedDataParallel(module)
    with model.no_sync():
        training.backward(model, x)
    training.backward(plain, x)
    training.assert_same(model.module, plain, rtol=0, atol=0)
    assert all(name.startswith("module.") for name in model.state_dict())


def test_bad_input():
    with pytest.raises(TypeError, match="wraps a module, not function"):
        DistributedDataParallel(lambda x: x)
    with pytest.raises(ValueError, match="device_ids takes one device"):
        DistributedDataParallel(torch.nn.Linear(1, 1), device_ids=[0, 1])
    with pytest.raises(TypeError, match=r"use its \.module"):
        copy.deepcopy(DistributedDataParallel(torch.nn.Linear(1, 1)))
