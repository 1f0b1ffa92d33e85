"""`init` then `run` from an installed copy, which has only what packaging gave it."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGED = "aioflow cli tools pyproject.toml README.md LICENSE .gitignore"


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_dependencies(requirements, site_packages):
    """Only the declared dependencies, taken from this environment to spare the network."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        installed = importlib.metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(installed.locate_file(name))
        link_dependencies(installed.requires or [], site_packages)


@pytest.mark.timeout(600)  # from git, it compiles the core afresh
@pytest.mark.parametrize(
    ("source", "compiler", "core"),
    [("path", "cc", "compiled"), ("git", "cc", "compiled"), ("git", "no-such-cc", "interpreted")],
)
def test_an_installed_copy_works_with_the_base_dependencies_alone(
    tmp_path, monkeypatch, source, compiler, core
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.delenv("AIOFLOW_PURE", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    origin = ROOT
    if source == "git":
        if compiler == "cc":  # the last -O counts, and optimising is most of the build's time
            (tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
            (tmp_path / "cc").chmod(0o755)
            monkeypatch.setenv("CC", str(tmp_path / "cc"))
        repository = tmp_path / "repository"
        repository.mkdir()
        for name in PACKAGED.split():
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, repository / name)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in ("init", "add .", "commit --no-gpg-sign -m all"):
            run(*git, *arguments.split(), cwd=repository)
        origin = f"git+{repository.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-cache-dir"]
    run(*pip, "wheel", *offline, "--no-build-isolation", origin, cwd=tmp_path)

    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (wheel,) = tmp_path.glob("aioflow-*.whl")
    run(*pip, "--python", home / "bin/python", "install", *offline, "--no-compile", wheel, cwd=home)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    installed = {re.sub("-.*", "", path.name) for path in site_packages.iterdir()}
    assert installed == {"aioflow", "aioflow_cli", "pytest_aioflow"}
    assert (site_packages / "aioflow" / "py.typed").is_file()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    link_dependencies(project["dependencies"], site_packages)

    report = json.loads(run(home / "bin/aioflow", "doctor", "--json", cwd=tmp_path))
    assert report["core"].partition(":")[0] == core
    run(home / "bin/aioflow", "init", "first", cwd=tmp_path)
    output = run(home / "bin/aioflow", "run", "first/config.yaml", "--json", cwd=tmp_path)
    result = json.loads(output.splitlines()[-1])["result"]
    assert result == pytest.approx({"slope": 3, "intercept": -2}, abs=0.01)
