from tests.runtime.conftest import *  # noqa: F403
