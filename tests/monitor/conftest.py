from tests.monitor.fixtures import *  # noqa: F403
