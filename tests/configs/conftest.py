import asyncio
import importlib
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401

JOBS = Path(__file__).parents[2] / "configs/jobs"


@pytest.fixture
def run_example(tmp_path, monkeypatch, aioflow_session):
    """Calls an example's `main` in this process, which spares a test the imports of a new one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(JOBS)
    yield lambda name, **args: asyncio.run(importlib.import_module(name).main(**args))
    for path in JOBS.glob("*.py"):
        sys.modules.pop(path.stem, None)
