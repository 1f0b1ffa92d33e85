import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.chat.models import CHAT, write_model

PARTS = ["generation", "kv_cache", "loading", "prompts", "protocol", "sampling", "text"]


@pytest.fixture(scope="session")
def llm():
    """The job's modules, kept out of `sys.modules`, where other jobs' files could meet them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHAT.with_name("jobs"))
        modules = {name: importlib.import_module(f"llm.{name}") for name in PARTS}
    for name in [each for each in sys.modules if each.partition(".")[0] in ("llm", "model_folder")]:
        del sys.modules[name]
    return SimpleNamespace(**modules)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """More would spin while they wait for each other, and starve the server on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))
