"""NCCL with a single rank, which needs only one GPU. A job of one process never calls NCCL."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aioflow as af


@pytest.fixture
def collective():
    from aioflow.devices.cuda import nccl

    nccl.require()
    stream = af.Stream("cuda")
    communicator = af.submit(nccl.Communicator, nccl.new_id(), 1, 0, stream=stream).result()

    def run(name, host, reduction=""):
        source = af.asarray(host)[::-1]
        out = af.empty_like(source)
        options = {"reduction": reduction, "root": 0, "stream": None}
        af.submit(lambda *both: communicator.run(name, *both, **options), source, out, writes=[out])
        return out.numpy()[::-1]

    yield run
    communicator.destroy()
    communicator.join()


@pytest.mark.parametrize("dtype", ["bool", "int16", "int64", "float16", "bfloat16", "complex64"])
def test_every_collective_returns_the_only_ranks_values(collective, dtype):
    host = np.arange(5).astype(getattr(af, dtype))
    for name in ("broadcast", "all_gather", "all_to_all"):
        assert_array_equal(collective(name, host), host)
    for name in ("all_reduce", "reduce_scatter"):
        assert_array_equal(collective(name, host, "sum"), host)


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_max_and_min_carry_every_kind_of_float(collective, dtype, reduction):
    values = [np.nan, -np.nan, -np.inf, -1.5, -0.0, 2, np.inf]
    found = collective("all_reduce", np.array(values).astype(getattr(af, dtype)), reduction)
    assert_array_equal(found.astype(float), values)
