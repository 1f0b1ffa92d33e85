import pytest

from tests.support import Gate


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
