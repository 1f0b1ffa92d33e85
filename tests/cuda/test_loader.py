import numpy as np
import pytest

import aioflow as af
from aioflow.data import Loader
from tests.data.helpers import activities, until

DATA = np.arange(12 * 40_000, dtype=np.float32).reshape(12, -1)


def test_batches_arrive_on_the_gpu_across_a_reset():
    seen = []
    for rows, labels in Loader([(row, n) for n, row in enumerate(DATA)], 2):
        assert rows.device == labels.device == "cuda:0"
        af.session().reset(cancel=True)
        seen.append((rows - labels[:, None] * 40_000).numpy())
    np.testing.assert_array_equal(np.concatenate(seen), DATA[[0] * 12])


def test_uploads_overlap_compute_and_later_batches_are_written_to_pinned_memory(hold, monkeypatch):
    from aioflow.devices.cuda import transfers

    pinned, upload = [], transfers.upload
    monkeypatch.setattr(
        transfers,
        "upload",
        lambda host, out: pinned.append(transfers.staging.owns(host)) or upload(host, out),
    )
    _, release = hold(af.zeros(1), stream=af.Stream("cuda"))
    batches = list(Loader(DATA, 2, workers=1))
    release()
    assert not pinned[0] and all(pinned[2:]) and len(pinned) == 6
    np.testing.assert_array_equal(af.concat(batches).numpy(), DATA)


def test_an_upload_that_fails_is_raised_only_to_whoever_asks_for_it(simulator):
    af.configure(stall_timeout=0.01)
    simulator.set_memory_limit(1 << 16)
    batches = iter(Loader(DATA, 2, workers=1))
    until(lambda: activities()[0]["ready"] == 2)
    af.synchronize()
    with pytest.raises(af.OutOfMemoryError):
        next(batches)
