"""`while_connected`, on ASGI's messages alone. The example server's tests use real sockets."""

import asyncio
from types import SimpleNamespace

import pytest

from aioflow.serving import ClientDisconnected, while_connected
from tests.serving.models import NEVER, Counter, Model, counted, outcomes, read, started, until


async def test_a_client_that_goes_leaves_its_batch():
    double, messages = Model("plain", max_wait=NEVER), asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b""})  # of a GET, which nobody read
    asking = await started(while_connected(messages.get, double.call(1)))
    await until(lambda: messages.empty() and double.call.stats().queued)
    messages.put_nowait({"type": "http.disconnect"})
    assert await outcomes(asking) == [ClientDisconnected]
    await until(lambda: double.call.stats().cancelled)
    assert double.batches == []


async def test_a_client_that_stays_gets_the_result_or_the_failure():
    request, count = SimpleNamespace(receive=asyncio.Queue().get), Counter("plain")
    assert await read(await while_connected(request, count.call(2))) == counted(2)
    with pytest.raises(ValueError, match="-1"):
        await while_connected(request, read(count.call(-1)))
    with pytest.raises(TypeError, match="expected a request or an ASGI receive, not dict"):
        await while_connected({}, read(count.call(1)))
    await until(lambda: len(asyncio.all_tasks()) == 1)
