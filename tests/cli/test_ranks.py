"""`aioflow run` with real ranks."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from aioflow._platform import host
from tests.support import LIMIT, REAL_GPU, SIMULATOR_PATH

MPIEXEC = Path(sys.executable).with_name("mpiexec")
PRELUDE = """
import ctypes, json, os, signal, subprocess, sys, time
import psutil
import aioflow as af
RANK = int(os.environ["RANK"])

def say(text):
    print(text + "\\n", end="")

def wait_until_dead(pid):
    while psutil.pid_exists(pid):
        time.sleep(0.01)

def everyone(value=None):
    from mpi4py import MPI
    return MPI.COMM_WORLD.allgather(value)
"""


def job(source):
    return PRELUDE + textwrap.dedent(source)


@pytest.fixture(autouse=True)
def unshared_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def family_of(running):
    return psutil.Process(running.process.pid).children(recursive=True)


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


def lines_of(rank, output):
    prefix = b"[rank %d] " % rank
    return [line[len(prefix) :] for line in output.split(b"\n") if line.startswith(prefix)]


def test_variables_output_logs_trace_and_result(cli):
    source = job("""
        def main(note):
            names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE OMP_NUM_THREADS".split()
            seen = [*(int(os.environ[name]) for name in names), af.session().options.cores]
            for piece in (b"torn ", b"\\xff\\0\\x1b ", b"or not\\n"):
                os.write(1, piece)
                everyone()
            for index in range(20):
                print(str(RANK) * 70_000, index)
            ctypes.CDLL(None).puts(b"from C")
            print("unfinished", end="")
            for _ in af.progress(range(2), label="steps"):
                af.submit(abs, af.submit(abs, RANK), name=f"work of {RANK}").result()
            return {"seen": everyone(seen), "rank": RANK, "note": note, "stdin": sys.stdin.read()}
    """)
    note = 'a : "b" $c é'
    options = "--ranks", 3, "--log-dir", "logs/new", "--trace", "t.json", f"--set=args.note={note}"
    running = cli.start("run", cli.write_job(source), "--json", *options)
    out, err = running.process.communicate(timeout=LIMIT)
    assert running.process.returncode == 0, err
    record, share = json.loads(out.splitlines()[-1]), max(host.usable_cores() // 3, 1)
    seen = [[rank, rank, 3, 3, share, share] for rank in range(3)]
    assert record["result"] == {"seen": seen, "rank": 0, "note": note, "stdin": ""}
    assert (record["status"], record["ranks"], record["device"]) == ("ok", 3, "cpu")

    assert len(out.splitlines()) == 3 * 23 + 2
    for rank in range(3):
        long = [b"%s %d" % (b"%d" % rank * 70_000, index) for index in range(20)]
        printed = [b"torn \xff\0\x1b or not", *long, b"from C", b"unfinished"]
        assert lines_of(rank, out) == printed
        assert lines_of(rank, err)[-1].startswith(b"steps: 2/2")
        log = (cli.folder / "logs/new" / f"rank-{rank}.log").read_bytes()
        assert log.startswith(printed[0])
        assert b"steps: 2/2" in log

    assert [path.name for path in cli.folder.glob("t.*")] == ["t.json"]
    events = json.loads((cli.folder / "t.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    work = {(names[each["pid"]], each["name"]) for each in events if "work" in each["name"]}
    assert work == {(f"rank {rank}: job", f"work of {rank}") for rank in range(3)}
    arrows = [each["id"] for each in events if each["ph"] == "s"]
    assert len(arrows) == len(set(arrows))


def test_the_cause_is_reported_first_and_survivors_are_ended(cli):
    source = job("""
        def main():
            everyone()
            if RANK == 0:
                raise af.CollectiveError("rank 2 is at fault", (2,))
            if RANK == 1:
                say("ready")
                try:
                    time.sleep(100)
                finally:
                    say("cleaning up")
                    ctypes.PyDLL(None).sleep(100)  # holds the GIL
            try:
                af.dist.recv(0).numpy()
            except af.CollectiveError:
                say("failing")
            raise ValueError("the \\x1b real cause")
    """)
    running = cli.start_job(source, "ranks: 3\nlog_dir: logs\nenv: {AIOFLOW_SHUTDOWN_TIMEOUT: 0.1}")
    running.wait_for("[rank 2] failing")
    family = family_of(running)
    done = running.finish()
    assert not living(family)
    error = done.json["error"]
    assert (done.code, error["type"], error["rank"]) == (1, "ValueError", 2)
    assert done.err.startswith("error: rank 2 failed: ValueError: the \\x1b real cause\n[rank 2] T")
    assert "rank 0 then failed: CollectiveError: rank 2 is at fault\n" in done.err
    assert "[rank 1] cleaning up\n" in done.out
    assert (cli.folder / "logs/rank-2.log").read_text().endswith(error["traceback"])


def test_ranks_that_die_without_a_word(cli):
    source = job("""
        import resource
        def main():
            pids = everyone(os.getpid())
            if RANK == 2:
                print("last words", end="")
                os.kill(os.getpid(), signal.SIGKILL)
            wait_until_dead(pids[2])
            while b"last words" not in open("out", "rb").read():
                time.sleep(0.01)
            if RANK == 0:
                os._exit(0)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
    """)
    with (cli.folder / "out").open("wb") as out:
        done = cli("run", cli.write_job(source, "ranks: 3"), stdout=out)
    assert done.code == 128 + signal.SIGKILL
    assert done.err.startswith("error: rank 2 failed: the process was killed by SIGKILL")
    assert "rank 0 then failed: the process exited with status 0 before" in done.err
    assert "rank 1 then failed: the process was killed by SIGSEGV" in done.err
    assert re.search(r'\[rank 1\] +File ".*job.py", line \d+ in main', done.err)
    assert "3; rank 2 failed" in (cli.folder / "out").read_text()


SLEEPER = job("""
    def main():
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        try:
            if everyone() and RANK == 0:
                say("ready")
            time.sleep(100)
        finally:
            say("cleaned up")
""")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_rank(cli, stop):
    running = cli.start_job(SLEEPER, "ranks: 2", start_new_session=True)
    running.wait_for("[rank 0] ready")
    family = family_of(running)
    os.killpg(running.process.pid, stop)  # as a terminal does
    done = running.finish()
    assert (done.code, done.json["status"]) == (128 + stop, "interrupted")
    assert done.err == f"error: the job was interrupted by {stop.name}\n"
    assert done.out.count("] cleaned up\n") == 2
    assert not living(family)


def test_a_timeout_stops_every_rank(cli):
    done = cli.run_job(job("def main(): time.sleep(100)"), "ranks: 2\ntimeout: 200ms")
    assert (done.code, done.json["status"]) == (124, "timeout")
    assert done.err == "error: the job ran past its timeout of 0.2s\n"


def test_killing_the_launcher_leaves_no_process(cli):
    running = cli.start_job(SLEEPER, "ranks: 2")
    running.wait_for("[rank 0] ready")
    family = family_of(running)
    assert [each.name() for each in family].count("sleep") == 2
    running.signal(signal.SIGKILL)
    deadline = time.monotonic() + LIMIT
    while living(family) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not living(family)


def test_a_mistake_that_every_rank_finds_is_reported_once(cli):
    done = cli.run_job("def main(): pass", "ranks: 2\nargs: {lr: 1}")
    assert (done.code, done.json["status"]) == (2, "invalid")
    assert re.fullmatch(r"error: project/job.yaml:3: main\(\) takes no argument 'lr'.*\n", done.err)


@pytest.mark.skipif(REAL_GPU, reason="counts on the simulator's two GPUs")
def test_each_rank_has_its_own_gpu_and_keeps_the_users_thread_count(cli):
    source = job("""
        def main():
            return everyone([str(af.ones(2).device), os.environ["OMP_NUM_THREADS"]])
    """)
    env = {"PYTHONPATH": SIMULATOR_PATH, "OMP_NUM_THREADS": "5"}
    done = cli.run_job(source, "ranks: 2\ndevice: auto", env=env)
    assert done.json["result"] == [["cuda:0", "5"], ["cuda:1", "5"]]


def test_hosts_are_reached_through_mpiexec(cli):
    """Both "machines" are this one: the stand-in for ssh runs its command here."""
    shell = cli.folder / "shell"
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        'export MACHINE=$1; shift; exec sh -c "$*"\n'
    )
    shell.chmod(0o755)
    source = job("""
        def main():
            say("{MACHINE} {LOCAL_RANK} {LOCAL_WORLD_SIZE}".format(**os.environ))
    """)
    config = cli.write_job(source, "hostfile: machines")
    (cli.folder / "project/machines").write_text("127.0.0.2 slots=2\n127.0.0.3\n")
    env = {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(shell), "HYDRA_IFACE": "lo"}
    done = cli("run", config, env=env)
    assert done.code == 0, done.err
    assert sorted(done.out.splitlines()[:3]) == [
        "[rank 0] 127.0.0.2 0 2",
        "[rank 1] 127.0.0.2 1 2",
        "[rank 2] 127.0.0.3 0 1",
    ]

    shell.write_text("#!/bin/sh\necho no route to the host >&2; exit 255\n")
    done = cli("run", config, "--json", env=env)
    assert (done.code, done.json["error"]["type"]) == (1, "LaunchError")
    assert done.err.startswith("[mpiexec] ") and "check that `ssh HOST true` works" in done.err


def under_mpiexec(cli, source):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "aioflow_cli", "run", "--json"]
    config = cli.write_job(job(source), "ranks: 1")
    return subprocess.run(
        [*command, config],
        cwd=cli.folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )


def test_inside_an_existing_mpiexec(cli):
    done = under_mpiexec(cli, "def main(): say('here'); return everyone(RANK)")
    assert (done.returncode, done.stderr) == (0, "")
    *printed, last = done.stdout.splitlines()
    assert sorted(printed) == ["", "[rank 0] here", "[rank 1] here"]
    assert (json.loads(last)["result"], json.loads(last)["ranks"]) == ([0, 1], 2)


def test_a_failure_ends_an_existing_mpiexec(cli):
    done = under_mpiexec(cli, "def main(): everyone(); 1 / (1 - RANK); time.sleep(100)")
    assert done.returncode != 0
    assert done.stderr.startswith("error: rank 1 failed: ZeroDivisionError")


def test_rank_0_does_not_report_success_inside_an_mpiexec_that_fails(cli):
    done = under_mpiexec(cli, "def main(): everyone(); 1 / (1 - RANK)")
    assert done.returncode != 0
    records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert {record["status"] for record in records} == {"failed"}


def test_a_terminal_gets_every_ranks_bar(cli):
    source = job("""
        def main():
            for _ in af.progress(range(3), label="train"):
                say("a line")
                everyone()
                time.sleep(0.1)  # so that both bars are on the screen as the first one closes
    """)
    ours, theirs = pty.openpty()
    running = cli.start(
        "run",
        cli.write_job(source, "ranks: 2"),
        env={"TERM": "xterm"},
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += terminal.read(4096)
    assert running.finish().code == 0
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    for rank in range(2):
        assert re.search(rf"\[rank {rank}\] train ━+ 3/3", text)
        assert text.count(f"[rank {rank}] a line") == 3


def test_one_rank_with_a_log(cli):
    source = job("def main(): say(input()); return RANK")
    running = cli.start_job(source, "log_dir: logs", stdin=subprocess.PIPE)
    running.process.stdin.write(b"typed\n")
    done = running.finish()
    assert (done.json["result"], done.out.splitlines()[0]) == (0, "typed")
    assert (cli.folder / "logs/rank-0.log").read_text() == "typed\n"


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "1"},
    ],
)
def test_one_rank_of_a_launcher_without_mpi(cli, variables):
    source = """
        import aioflow as af
        async def main():
            rows = [batch.item() async for batch in af.data.Loader(range(4), batch_size=1)]
            print(af.dist.rank(), af.dist.world_size(), af.dist.local_rank(), rows)
    """
    done = cli.run_job(source, env=variables)
    assert (done.code, done.out) == (0, "[rank 1] 1 2 1 [1, 3]\n")
