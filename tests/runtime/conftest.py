import asyncio

import pytest
import uvloop

import aioflow as af


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def two_cores(aioflow_session):
    af.configure(cores=2)
