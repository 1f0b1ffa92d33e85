"""Runs the command line as its users do: as a process."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

from tests.monitor.fixtures import *  # noqa: F403

LIMIT = 60


def inherited():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AIOFLOW_", "PYTHON", "FORCE_COLOR", "TTY_"))
        or name == "AIOFLOW_RUNTIME_DIR"
    }


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        record = json.loads(self.out.splitlines()[-1], parse_constant=refuse_constant)
        assert record["exit_code"] == self.code
        return record


class Running:
    def __init__(self, process):
        self.process = process
        self.seen = ""

    def wait_for(self, word):
        """A gate: returns once the job has printed `word` on a line of its own."""
        while (line := self.process.stdout.readline().decode()) != f"{word}\n":
            assert line, f"it ended before {word!r}: {self.finish()}"
            self.seen += line
        self.seen += line

    def signal(self, number):
        self.process.send_signal(number)

    def finish(self):
        out, err = self.process.communicate(timeout=LIMIT)
        return Finished(
            self.process.returncode, self.seen + (out or b"").decode(), (err or b"").decode()
        )


class CommandLine:
    def __init__(self, folder, clean_up):
        self.folder = folder
        self._clean_up = clean_up

    def write_job(self, source, config="", entry="job.py:main"):
        """Returns the config's path, in a folder that is not the working one."""
        project = self.folder / "project"
        project.mkdir(exist_ok=True)
        (project / "job.py").write_text(textwrap.dedent(source), encoding="utf-8")
        (project / "job.yaml").write_text(f"entry: {entry}\n{config}\n", encoding="utf-8")
        return "project/job.yaml"

    def start(self, *arguments, env=None, **streams):
        process = subprocess.Popen(
            [sys.executable, "-m", "aioflow_cli", *map(str, arguments)],
            cwd=self.folder,
            env=inherited() | (env or {}),
            bufsize=0,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        )
        self._clean_up.enter_context(process)
        self._clean_up.callback(process.kill)
        return Running(process)

    def __call__(self, *arguments, **options):
        return self.start(*arguments, **options).finish()

    def start_job(self, source, config="", entry="job.py:main", **options):
        return self.start("run", self.write_job(source, config, entry), "--json", **options)

    def run_job(self, *arguments, **options):
        return self.start_job(*arguments, **options).finish()


@pytest.fixture
def cli(tmp_path):
    with contextlib.ExitStack() as clean_up:
        yield CommandLine(tmp_path, clean_up)
