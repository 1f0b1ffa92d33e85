"""Which core runs, and that users cannot tell them apart."""

import bisect
import inspect
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import aioflow as af
from aioflow import _platform

PACKAGE = Path(af.__file__).parent
REPORT = """
import aioflow as af, inspect
assert af.submit(int, af.ones(()) + 1).result() == 2
print(inspect.isfunction(af.runtime.Binding.scan), af._platform.core_status())
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "aioflow", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def report(checkout, pure="0"):
    env = os.environ | {"AIOFLOW_PURE": pure}
    return subprocess.check_output([sys.executable, "-c", REPORT], cwd=checkout, env=env, text=True)


def test_the_suite_runs_the_core_that_it_is_meant_to():
    assert (os.environ.get("AIOFLOW_PURE") == "1") != _platform.COMPILED, _platform.core_status()


def test_the_binaries_run_until_they_are_declined_or_their_source_is_edited(checkout):
    assert report(checkout) == "False compiled\n"
    assert report(checkout, pure="1") == "True interpreted: AIOFLOW_PURE is set\n"
    with open(checkout / "aioflow/tensor/core/spec.py", "a") as source:
        source.write("\n")
    assert report(checkout).startswith("True interpreted: aioflow.tensor.core.spec has changed")


def test_without_binaries_the_source_runs(checkout):
    shutil.rmtree(checkout / "aioflow/_compiled")
    assert report(checkout).startswith("True interpreted: it was not built")


def test_help_has_the_words_and_the_signature_of_every_public_name():
    ours = [getattr(af, name) for name in af.__all__]
    ours = [each for each in ours if getattr(each, "__module__", "").startswith("aioflow")]
    for kind in (af.Tensor, af.Instruction, af.Stream):
        members = [getattr(kind, name) for name in dir(kind) if not name.startswith("_")]
        ours += filter(callable, members)
    assert len(ours) > 250
    assert [each for each in ours if not each.__doc__] == []
    assert "reads" in inspect.signature(af.submit).parameters
    assert "blocks" in af.Tensor.shape.__doc__


def test_a_tensor_has_every_protocol_that_a_python_class_would():
    class Reflecting:
        def __radd__(self, other):
            return "reflected"

    x = af.arange(4)
    assert [each.item() for each in reversed(x)] == [3, 2, 1, 0] and bisect.bisect(x, 2) == 3
    assert 2 in x and 7 not in x and len(x) == 4 and [10, 11][x[1]] == 11
    assert x + Reflecting() == "reflected" and {x: 1}[x] == 1 and weakref.ref(x)() is x
    assert (2**x).tolist() == [1, 2, 4, 8] and divmod(x, 2)[1].tolist() == [0, 1, 0, 1]
    for refused in (lambda: x + "text", lambda: None * x, lambda: pow(x, 2, 3), lambda: x < None):
        with pytest.raises(TypeError):
            refused()
    with pytest.raises((AttributeError, TypeError)):
        del x[0]
    with pytest.raises(AttributeError):
        x.grad = None
    assert (x == None) is False  # noqa: E711
