import json
import random
import subprocess
import sys

import pytest

from aioflow.jobs.config.errors import ConfigError
from aioflow.jobs.config.schema import load_config
from aioflow.jobs.runner.entry import load_entry

SOURCE = "VALUE = 1\ndef main(x=2): return x\ndef steps(): yield\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("_AIOFLOW_JOB_FILE", "")
    (tmp_path / "code").mkdir()
    (tmp_path / "job.py").write_text(SOURCE)
    (tmp_path / "code/random.py").write_text(SOURCE)
    (tmp_path / "needy.py").write_text("import not_installed")

    def load(entry, rest=""):
        (tmp_path / "c.yaml").write_text(f"entry: {entry}\n{rest}")
        return load_entry(load_config(tmp_path / "c.yaml"))

    yield load
    for name in ("job", "_aioflow_job_job", "_aioflow_job_random", "aioflow.jobs.job_file"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("entry", ["job.py:main", "job:main", r"code\random.py:main"])
def test_every_form_finds_the_function_and_replaces_no_module(load, entry):
    assert load(entry, "args: {x: 5}")() == 5
    assert sys.modules["random"] is random


@pytest.mark.parametrize(
    ("entry", "rest", "message"),
    [
        ("jbo.py:main", "", ":1: no such file: .*/jbo.py; did you mean 'job.py'"),
        ("job.main", "", ":1: no such file: .*entry must be file.py:function"),
        ("job.py:main()", "", ":1: entry must be file.py:function"),
        ("job.py:mian", "", ":1: job.py has no function 'mian'; did you mean 'main'"),
        ("job.py:VALUE", "", ":1: VALUE is not a function"),
        ("job.py:steps", "", r":1: steps\(\) yields"),
        ("no.where:main", "", ":1: no module named 'no'"),
        ("job.py", "args: {x: 1}", ":2: a script takes no args"),
    ],
)
def test_a_wrong_entry_is_explained(load, entry, rest, message):
    with pytest.raises(ConfigError, match=message):
        load(entry, rest)


def test_a_modules_own_missing_import_is_not_blamed_on_the_config(load):
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        load("needy:main")


SPAWNING = """
import cProfile, multiprocessing, pathlib
from dataclasses import dataclass

import helper

@dataclass
class Found:
    file: str

def look(found):
    return Found(found.file + pathlib.Path(__file__).name)

def main(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(look, [Found("")]).get(60).file
"""


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("train.v2.py", "forkserver"),
        ("profile.py", "spawn"),
        ("numpy.py", "spawn"),
        ("twin.py", "spawn"),
        ("random.py", "forkserver"),
    ],
)
def test_spawned_children_find_the_jobs_functions(tmp_path, name, method):
    (tmp_path / "code/twin").mkdir(parents=True)
    for empty in ("helper.py", "twin/__init__.py"):
        (tmp_path / "code" / empty).touch()
    (tmp_path / "code" / name).write_text(SPAWNING)
    (tmp_path / "c.yaml").write_text(f"entry: code/{name}:main\nargs: {{method: {method}}}")
    command = [sys.executable, "-m", "aioflow_cli", "run", "c.yaml", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1])["result"] == name, done.stderr
