"""The directory of sockets: its privacy, its depth, and what dead processes leave in it."""

import os
import stat

import pytest

from aioflow.monitor.client import rpc
from aioflow.monitor.socket_dir import SocketDir
from tests.monitor.jobs import IDLE, eventually, look


@pytest.mark.parametrize("kind", ["link", "shared", "file"])
def test_an_unsafe_folder_is_left_alone_and_the_job_runs(start_job, runtime_dir, tmp_path, kind):
    elsewhere = runtime_dir if kind == "shared" else tmp_path / "elsewhere"
    elsewhere.mkdir(0o700)
    (elsewhere / "notes").touch()
    if kind == "link":
        runtime_dir.symlink_to(elsewhere)
    elif kind == "shared":
        runtime_dir.chmod(0o755)
    else:
        runtime_dir.touch()
    mode = runtime_dir.stat().st_mode
    job = start_job(IDLE)
    assert job.paused() == ["7"]
    assert (os.listdir(elsewhere), runtime_dir.stat().st_mode) == (["notes"], mode)
    assert look("instructions") == []
    assert str(runtime_dir) in rpc.socket_dir_problem()
    job.finish()


def test_an_empty_folder_of_ours_is_made_private(runtime_dir):
    runtime_dir.mkdir(0o755)
    assert rpc.socket_dir_problem() is None
    with SocketDir(str(runtime_dir), create=True):
        assert stat.S_IMODE(runtime_dir.stat().st_mode) == 0o700


def test_a_folder_too_deep_for_a_socket_address_works(start_job, runtime_dir, monkeypatch):
    deep = runtime_dir / ("d" * 200) / ("e" * 200)
    monkeypatch.setenv("AIOFLOW_RUNTIME_DIR", str(deep))
    job = start_job(IDLE)
    job.paused()
    assert job.look("instructions")["status"] == "ok"
    job.finish()
    assert not list(deep.iterdir())


def test_sockets_of_dead_processes_go_at_the_next_look_or_start(start_job, runtime_dir):
    first, second = start_job(IDLE, "first.py"), start_job(IDLE, "second.py")
    for job in (first, second):
        job.paused()
    for job in (first, second):
        job.process.kill()
        job.process.wait()
    (runtime_dir / "123.sock").write_text("not a socket")
    with pytest.raises(rpc.NoSuchSession):
        first.look("threads")
    assert set(os.listdir(runtime_dir)) == {"123.sock", f"{second.pid}.sock"}
    third = start_job(IDLE)
    third.paused()
    eventually(lambda: set(os.listdir(runtime_dir)) == {"123.sock", f"{third.pid}.sock"})
