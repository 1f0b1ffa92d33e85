import importlib.metadata

import pytest


def test_init_then_run(cli):
    made = cli("init", "my [new] job/a")
    assert made.code == 0
    assert "aioflow run 'my [new] job/a/config.yaml'" in made.out
    result = cli("run", "my [new] job/a/config.yaml", "--json").json["result"]
    assert result == pytest.approx({"slope": 3, "intercept": -2}, abs=0.01)


def test_init_never_overwrites_and_leaves_nothing_half_made(cli):
    (cli.folder / "job.py").write_text("mine")
    done = cli("init")
    assert (done.code, done.err) == (2, "error: job.py: already exists; nothing was written\n")
    assert [(path.name, path.read_text()) for path in cli.folder.iterdir()] == [("job.py", "mine")]


def test_version_loads_neither_the_library_nor_rich(cli):
    done = cli("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.code, done.out) == (0, f"aioflow {importlib.metadata.version('aioflow')}\n")
    imported = {line.split("|")[-1].strip() for line in done.err.splitlines()}
    assert imported & {"typer", "aioflow", "numpy", "rich"} == {"typer"}
