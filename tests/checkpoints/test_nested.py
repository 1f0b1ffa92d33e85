"""Nested checkpoints, such as a model's and an optimizer's `state_dict`."""

import pytest
import torch
from torch.distributed import HashStore
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import aioflow as af


def trained(steps):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9))
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).reshape(2, 3).bfloat16())[0].sum().backward()
    optimizer.step()


def test_training_resumes_from_the_values_at_the_save(tmp_path):
    (model, optimizer), (twin, twins_optimizer) = trained(2), trained(0)
    af.save(tmp_path / "a", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    step(model, optimizer)
    loaded = af.load(tmp_path / "a").result()
    twin.load_state_dict(loaded["model"])
    twins_optimizer.load_state_dict(loaded["optimizer"])
    step(twin, twins_optimizer)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert twins_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


def test_a_flat_state_dict_is_torchs_on_request(tmp_path):
    state = trained(1)[0].state_dict()
    af.save(tmp_path / "a", state)
    assert isinstance(af.load(tmp_path / "a").result()["0.weight"], af.Tensor)
    loaded = af.load(tmp_path / "a", output="torch").result()
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_values_keep_their_types_and_paths_may_collide(tmp_path):
    plain = {1: [None, True, 2**70, float("inf"), "text", (1, 2.0), {}], "dict": {"tuple": []}}
    af.save(tmp_path / "a", {"plain": plain, 0: af.ones(2), "0": af.zeros(2)}, {"run": "x"})
    loaded = af.load(tmp_path / "a").result()
    assert (repr(loaded["plain"]), loaded.metadata) == (repr(plain), {"run": "x"})
    assert (loaded[0].tolist(), loaded["0"].tolist()) == ([1, 1], [0, 0])
    plain["self"] = plain
    with pytest.raises(ValueError, match="contains itself"):
        af.save(tmp_path / "a", plain)


def test_a_modules_versions_and_a_schedulers_milestones_are_kept(tmp_path):
    model, optimizer = trained(1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 5])
    af.save(tmp_path / "a", {"model": model.state_dict(), "schedule": schedule.state_dict()})
    loaded = af.load(tmp_path / "a").result()
    assert loaded["model"]._metadata["1"] == {"version": 2}
    assert list(loaded["schedule"]["milestones"].elements()) == [2, 2, 5]


class OnAGpu(torch.Tensor):
    def __array__(self, *arguments, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_torch_tensors_that_numpy_cannot_read(tmp_path):
    values = {
        "followed": torch.ones(2, requires_grad=True) * 2,
        "conjugate": torch.tensor([1j]).conj(),
        "far": torch.arange(2.0).as_subclass(OnAGpu),
    }
    af.save(tmp_path / "a", {"state": values})
    loaded = af.load(tmp_path / "a").result()["state"]
    assert [each.tolist() for each in loaded.values()] == [[2, 2], [-1j], [0, 1]]


def test_a_sharded_tensor_is_refused_with_the_way_to_gather_it(tmp_path):
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        shard = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(TypeError, match=r"'model.w' is sharded .* `full_state_dict=True`"):
            af.save(tmp_path / "a", {"model": {"w": shard}})
    finally:
        torch.distributed.destroy_process_group()
