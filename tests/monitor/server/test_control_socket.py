"""The control socket's life, its privacy, and clients that misbehave."""

import os
import pickle
import socket
import stat

from aioflow.monitor import protocol
from aioflow.monitor.client import rpc
from tests.monitor.jobs import IDLE, by_name, look


def test_the_socket_lasts_from_first_use_to_exit(start_job, runtime_dir):
    job = start_job("""
        pause(threading.active_count())
        af.configure(max_threads=1)
        af.submit(int).result()
        af.session().reset()
        heavy = {"psutil", "pynvml", "rich", "typer"} & set(sys.modules)
        pause(af.session().stats().threads, len(heavy))
    """)
    assert job.paused() == ["1"]
    assert not runtime_dir.exists()
    job.resume()
    assert job.paused() == ["0", "0"]
    assert stat.S_IMODE(runtime_dir.stat().st_mode) == 0o700
    (entry,) = runtime_dir.iterdir()
    assert (entry.name, stat.filemode(entry.stat().st_mode)) == (f"{job.pid}.sock", "srw-------")
    assert job.look("instructions")["resets"] == 1
    job.finish()
    assert not list(runtime_dir.iterdir())


def test_it_can_be_turned_off_and_on(start_job, runtime_dir):
    job = start_job(
        """
        af.session()
        pause(threading.active_count())
        af.configure(inspect=True)
        pause()
        af.configure(inspect=False)
        pause(threading.active_count())
        """,
        AIOFLOW_INSPECT="0",
    )
    assert job.paused() == ["1"] and not runtime_dir.exists()
    job.resume()
    job.paused()
    assert job.look("instructions")["status"] == "ok"
    job.resume()
    assert job.paused() == ["1"] and not list(runtime_dir.iterdir())


def test_a_forked_child_has_its_own_socket_and_leaves_the_parents(start_job, runtime_dir):
    job = start_job("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def sockets():
            return sum("socket" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(64))
        af.session()
        if os.fork() == 0:
            inherited = sockets()
            af.submit(int).result()
            pause(os.getpid(), inherited)
            sys.exit()
        os.wait()
        pause(sockets())
    """)
    child, inherited = map(int, job.paused())
    assert inherited == 0
    assert {each["pid"] for each in look("instructions")} == {job.pid, child}
    assert by_name(look("threads", child)[0]["threads"])["MainThread"]["tid"] == child
    job.resume()
    job.paused()
    assert [entry.name for entry in runtime_dir.iterdir()] == [f"{job.pid}.sock"]
    assert job.look("instructions")["status"] == "ok"


def test_bad_clients_harm_neither_the_job_nor_other_clients(start_job):
    job = start_job(f"signal.signal(signal.SIGPIPE, signal.SIG_DFL); {IDLE}")
    job.paused()
    snapshot = rpc.snapshot_request()
    reset = {"ask": "reset", "cancel": False}
    for garbage in (
        b"\n",
        b"\xff\xfe\x00\n",
        b"[" * 1000 + b"\n",
        b" " * 1025,
        pickle.dumps(snapshot) + b"\n",
        b"[]\n",
        *map(protocol.encode, ({"ask": []}, snapshot | {"protocol": 0})),
        *(protocol.encode(snapshot | {"topics": topics}) for topics in ("threads", [{}], ["x"])),
        *(protocol.encode(snapshot | {"limit": limit}) for limit in (-1, 10**9, True, None)),
        *(protocol.encode(reset | {"timeout": each}) for each in (float("nan"), -1.0, "1")),
        *(protocol.encode({"ask": "trace", "seconds": each}) for each in (1e9, -1.0, None)),
    ):
        assert job.send(garbage)["error"].startswith("bad request"), garbage
    with job.connect() as impatient:
        impatient.shutdown(socket.SHUT_RD)
        impatient.sendall(protocol.encode(snapshot))
    silent = [job.connect() for _ in range(40)]
    try:
        silent[-1].sendall(b'{"ask":')
        assert job.look("instructions")["resets"] == 0
        assert silent[0].recv(1) == b""  # there is room for only so many
        assert job.finish() == ""
    finally:
        for connection in silent:
            connection.close()


def test_each_side_refuses_another_user(start_job, monkeypatch):
    job = start_job("af.session(); pause(); os.geteuid = lambda: os.getuid() + 1; pause()")
    job.paused()
    with monkeypatch.context() as patch, job.connect() as connection:
        assert protocol.peer_is_this_user(connection)
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not protocol.peer_is_this_user(connection)
        assert "belongs to another user" in rpc.socket_dir_problem()
    job.resume()
    job.paused()
    with job.connect() as connection:
        assert connection.recv(1) == b""


def test_a_session_starts_where_no_thread_can(start_job, runtime_dir):
    job = start_job("""
        threading.stack_size(1 << 60)
        pause((af.ones(2) + 1).numpy().sum(), threading.active_count())
    """)
    assert job.paused() == ["4.0", "1"]
    assert not list(runtime_dir.iterdir())
    job.finish()
