"""The manual's code runs, its links lead somewhere, and it lists the whole public surface."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dist.ranks import MPIEXEC
from tests.support import SIMULATOR_PATH

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
LAUNCHERS = {"distributed.md": [MPIEXEC, "-n", "2", sys.executable]}
LAUNCHERS["testing.md"] = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml"]
NAMESPACES = "cuda data dist fft fused linalg metrics random serving testing torch".split()  # noqa: SIM905


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run(command, folder, **env):
    options = {"capture_output": True, "text": True, "timeout": 80}
    done = subprocess.run(command, cwd=folder, env=os.environ | env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search("Traceback|Warning|aioflow:", done.stderr), done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    env = {"PYTHONPATH": SIMULATOR_PATH} if page.name == "gpu.md" else {}
    if page.name == "chat.md":  # on a busy machine, torch's threads spin waiting for each other
        env = {"OMP_NUM_THREADS": "1"}
    run([*LAUNCHERS.get(page.name, [sys.executable]), "example.py"], tmp_path, **env)


def test_the_tutorials_commands_work(tmp_path):
    page = DOCS / "tutorial.md"
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    (tmp_path / "job.yaml").write_text(*blocks(page, "yaml"))
    for line in blocks(page, "console")[0].splitlines():
        arguments = shlex.split(line.removeprefix("$ aioflow"))
        assert '"weights": [' in run([sys.executable, "-m", "aioflow_cli", *arguments], tmp_path)


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (DOCS / "api.md").read_text()))
    for name in ["aioflow", *[f"aioflow.{each}" for each in NAMESPACES]]:
        module = importlib.import_module("aioflow.tensor.ops.random" if "random" in name else name)
        assert set(module.__all__) <= listed, name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_to_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [
        each.name for each in PAGES[1:] if f"docs/{each.name}" not in PAGES[0].read_text()
    ] == []
