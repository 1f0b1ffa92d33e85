import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request, aioflow_session):
    import aioflow as af

    af.configure(device=request.param)
    return request.param
