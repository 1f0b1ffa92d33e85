"""A failure that was caught frees its frames' arrays without the cycle collector."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest

import aioflow as af

arrays = []


def work(*_):
    local = np.ones(3)
    arrays.append(weakref.ref(local))
    raise ValueError("boom")


async def async_work():
    work()


def chained():
    try:
        work()
    except ValueError as error:
        raise ValueError("again") from error


def spoilt():
    tensor = af.ones(1)
    af.submit(work, writes=[tensor])
    return tensor


async def in_scope():
    async with af.scope():
        af.submit(work)


async def by_drain():
    af.submit(work)
    await af.drain()


@af.batched(max_wait=0)
def batched(items):
    work()


class Dataset:
    __getitem__ = work

    def __len__(self):
        return 1


async def load():
    async for _ in af.data.Loader(Dataset()):
        pass


async def fail_later(_):
    work()


async def skip_all():
    list(af.data.Pipeline([0, 1], max_failures=2, on_error=id).map(work))
    list(af.data.Loader(Dataset(), on_error=lambda *_: None))


WAYS = {
    "await": lambda: af.submit(work),
    "wait": lambda: af.submit(work).wait(),
    "result": lambda: af.submit(work).result(),
    "stream": lambda: af.submit(work, stream=af.Stream()),
    "coroutine": lambda: af.submit(async_work),
    "cause": lambda: af.submit(chained),
    "dependant": lambda: af.submit(str, af.submit(work)),
    "nested": lambda: af.submit(lambda: af.submit(work).result()),
    "gather": lambda: asyncio.gather(af.submit(work)),
    "scope": in_scope,
    "drain": by_drain,
    "tensor": lambda: spoilt() + 1,
    "gathered tensor": lambda: asyncio.gather(spoilt()),
    "ready": lambda: spoilt().ready(),
    "numpy": lambda: spoilt().numpy(),
    "item": lambda: spoilt().item(),
    "float": lambda: float(spoilt()),
    "tolist": lambda: spoilt().tolist(),
    "asarray": lambda: np.asarray(spoilt()),
    "batched": lambda: batched(1),
    "halved batch": lambda: asyncio.gather(batched(1), batched(2), return_exceptions=True),
    "loader": load,
    "loader, blocking": lambda: list(af.data.Loader(Dataset())),
    "pipeline": lambda: list(af.data.Pipeline([0]).map(work)),
    "pipeline, async": lambda: list(af.data.Pipeline([0]).map(fail_later)),
    "pipeline, generator": lambda: list(af.data.Pipeline([0]).flat_map(lambda x: map(work, [x]))),
    "pipeline, stream": lambda: list(af.data.Pipeline([0]).map(work, stream=af.Stream())),
    "pipeline, skipping": skip_all,
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_caught_failure_frees_its_frames(way):
    arrays.clear()
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            await WAYS[way]()
        await af.session().areset()  # so that no thread is still on its way out of the work
        await asyncio.sleep(0)
        assert arrays and not any(each() is not None for each in arrays)
    finally:
        gc.enable()


def test_a_failure_that_is_kept_keeps_its_frames_for_a_debugger():
    with pytest.raises(ValueError) as caught:
        af.submit(work).result()
    assert "local" in caught.traceback[-1].locals
