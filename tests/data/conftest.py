import pytest

import aioflow as af


@pytest.fixture(autouse=True)
def two_cores(aioflow_session):
    af.configure(cores=2)
