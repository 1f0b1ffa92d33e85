"""The launcher's decisions, made without any process."""

import itertools
import math
import os
import random
import signal
import sys
from types import SimpleNamespace

import pytest

import aioflow as af
from aioflow import devices
from aioflow.jobs.config.errors import ConfigError
from aioflow.jobs.config.schema import load_config
from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import Outcome, stopped
from aioflow.jobs.ranks.attempt import Attempt
from aioflow.jobs.ranks.deadline import KillDeadline
from aioflow.jobs.ranks.listener import Event
from aioflow.jobs.ranks.output import LineBuffer
from aioflow.jobs.ranks.plan import make_plan
from aioflow.jobs.ranks.root_cause import RankOutcomes
from aioflow.jobs.request import Request
from aioflow.jobs.runner.environment import thread_variables
from aioflow.monitor import identity
from aioflow.runtime import AioflowError
from aioflow.runtime import rank_env as placement
from tests.support import REAL_GPU

HYDRA = {"PMI_RANK": 5, "PMI_SIZE": 7, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 3}
SLURM = {"SLURM_LOCALID": 1, "SLURM_NODEID": 2, "SLURM_STEP_TASKS_PER_NODE": "2(x2),3"}
TORCHRUN = {"RANK": 5, "WORLD_SIZE": 7, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 3}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": 5, "SIZE": 7, "LOCAL_RANK": 1, "LOCAL_SIZE": 3}.items()
}


@pytest.fixture
def environment(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        devices.cuda.own_gpu.cache_clear()

    yield set_all
    devices.cuda.own_gpu.cache_clear()


@pytest.fixture
def load(tmp_path):
    def load(text, hostfile=None, **options):
        (tmp_path / "c.yaml").write_text(f"entry: job.py\n{text}")
        if hostfile is not None:
            (tmp_path / "machines").write_bytes(hostfile)
        return load_config(tmp_path / "c.yaml", **options)

    return load


def plan(config):
    return make_plan(config, Request(path=config.path), bars=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hosts: [a, b]", {"a": 1, "b": 1}),
        ("hosts: [a, b, c]\nranks: 7", {"a": 3, "b": 2, "c": 2}),
        ("hosts: [a, b]\nranks: 1", {"a": 1}),
        ("hosts: a:2, 10.0.0.2:3", {"a": 2, "10.0.0.2": 3}),
        ("hosts: {a: 2, b: 4}\nranks: 3", {"a": 2, "b": 1}),
        ("hosts:\n- a: 2\n- b slots=2", {"a": 2, "b": 2}),
        ("hosts: []", {}),
    ],
)
def test_hosts(load, text, expected):
    config = load(text)
    assert list(config.hosts.items()) == list(expected.items())
    assert config.ranks == (sum(expected.values()) or 1)


@pytest.mark.parametrize(
    "content",
    [
        b"a:2\nb:1",
        b"# rack 1\na slots=2 max_slots=8  # fast\n\n  b\n",
        b"a\nb\nA\n",
        "a\t2\r\nb\t1\r\n".encode("utf-16"),
    ],
)
def test_hostfiles(load, content):
    assert load("hostfile: machines", content).hosts == {"a": 2, "b": 1}


def test_hosts_on_the_command_line_replace_the_configs(load, tmp_path, monkeypatch):
    assert load("hostfile: missing", hosts="x:2").hosts == {"x": 2}
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/machines").write_text("y")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load("hosts: [a]", b"z").hosts == {"a": 1}
    assert load_config(tmp_path / "c.yaml", hostfile="machines").hosts == {"y": 1}


@pytest.mark.parametrize(
    ("text", "hostfile", "message"),
    [
        ("hosts: [a:2]\nranks: 3", None, "c.yaml:3: ranks is 3, but the hosts have slots for 2"),
        ("hosts: -oProxyCommand=x", None, "is not a host"),
        ("hosts: me@a", None, "~/.ssh/config"),
        ("hosts: 'node[1-4]'", None, "scontrol"),
        ("hosts: 2", None, "'2' is not a host"),
        ("hosts: {a: two}", None, "hosts.a must be a number of ranks"),
        ("hosts: [a]\nhostfile: machines", b"b", "not both"),
        ("hostfile: gone", None, "cannot read the hostfile"),
        ("hostfile: machines", b"# none\n", "names no host"),
        ("hostfile: machines", b"a\nb:0", "machines:2: b has 0 slots"),
        ("hostfile: machines", b"a,4", "machines:1: '4' is not a host"),
        ("log_dir: [a]", None, "log_dir must be text"),
    ],
)
def test_bad_hosts(load, text, hostfile, message):
    with pytest.raises(ConfigError, match=message):
        load(text, hostfile)


@pytest.mark.parametrize(
    "variables",
    [
        HYDRA,
        OPEN_MPI | {"PMIX_RANK": 5},
        SLURM | {"PMI_RANK": 5, "PMI_SIZE": 7},
        SLURM | {"PMIX_RANK": 5, "SLURM_NTASKS": 7},
        HYDRA | TORCHRUN | {"TORCHELASTIC_RUN_ID": "aioflow-1"},
    ],
)
def test_each_launchers_variables(environment, variables):
    environment(variables)
    assert placement.find_placement() == (5, 7, 1, 3)
    assert identity.rank() == 5
    assert placement.has_mpi_world()


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        TORCHRUN | SLURM | {"PMI_RANK": 1, "PMI_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"},
        SLURM | {"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 7},
        SLURM | {"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 7, "WORLD_SIZE": 7},
        SLURM | {"RANK": 5, "WORLD_SIZE": 7},
    ],
)
def test_launchers_without_mpi(environment, variables):
    environment(variables)
    assert placement.find_placement() == (5, 7, 1, 3)
    assert not placement.has_mpi_world()


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("r[1-2]-gpu[07,09],login", "r1-gpu07")]
)
def test_store_address_under_srun(environment, nodes, first):
    with pytest.raises(AioflowError, match="set MASTER_ADDR"):
        placement.store_address()
    environment({"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 1})
    assert placement.store_address() == (first, 20701)
    environment({"MASTER_ADDR": "chosen", "MASTER_PORT": 1234})
    assert placement.store_address() == ("chosen", 1234)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": 2}, "RANK must be from 0 to 1, but it is not set"),
        ({"WORLD_SIZE": 2, "RANK": 2}, "RANK must be from 0 to 1, but it is 2"),
        (HYDRA, "ranks is 2, but the launcher has started 7"),
        (TORCHRUN, "ranks is 2, but the launcher has started 7"),
    ],
)
def test_worlds_that_do_not_fit(environment, load, variables, message):
    environment(variables)
    with pytest.raises(ConfigError, match=message):
        plan(load("ranks: 2"))


def test_an_outer_launcher_of_one_process_is_forgotten(environment, load):
    environment({"PMI_RANK": 0, "PMI_SIZE": 1, "PMI_FD": 9})
    made = plan(load("ranks: 2"))
    assert made.command[0] == os.path.join(os.path.dirname(sys.executable), "mpiexec")
    assert "PMI_FD" not in made.env
    assert plan(load("ranks: 1")) is None


def test_without_the_mpi_extra(load, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert plan(load("ranks: 2")).launcher == []  # torch can carry the collectives
    with pytest.raises(ConfigError, match="2 ranks need mpi4py"):
        plan(load("hosts: [a, b]"))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"c.yaml:2: 2 ranks need mpi4py; .* `mpi` extra"):
        plan(load("ranks: 2"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"there is none; .* `mpi` extra"):
        plan(load("ranks: 2"))
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5'")
    (tmp_path / "mpiexec").chmod(0o755)
    with pytest.raises(ConfigError, match="is not MPICH's; use it as"):
        plan(load("ranks: 2"))


def test_cores_are_shared_out_unless_the_user_has_chosen(monkeypatch, environment):
    monkeypatch.setattr("aioflow.runtime.rank_env.usable_cores", lambda: 8)
    assert thread_variables({}, 3) == {"OMP_NUM_THREADS": "2", "AIOFLOW_CORES": "2"}
    assert thread_variables({"OMP_NUM_THREADS": "6"}, 16) == {"AIOFLOW_CORES": "1"}
    assert thread_variables({"AIOFLOW_CORES": "6"}, 2) == {"OMP_NUM_THREADS": "6"}
    environment(HYDRA)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(24 if pid else 8))
    assert placement.core_share(3) == 8  # bound to 8 of its launcher's 24


@pytest.mark.skipif(REAL_GPU, reason="counts on the simulator's two GPUs")
def test_more_ranks_than_gpus(environment, aioflow_session):
    environment(HYDRA)
    af.configure(device="auto")
    assert af.default_device() == "cpu"
    assert "3 ranks but 2 GPUs" in devices.auto_fallback_reason()
    with pytest.raises(af.DeviceUnavailable, match="3 ranks but 2 GPUs"):
        devices.find("cuda")
    assert devices.find("cuda:1") == "cuda:1"
    environment({"CUDA_VISIBLE_DEVICES": "4"})  # by a wrapper, for this rank alone
    assert devices.find("cuda") == "cuda:0"
    environment({placement.GPUS_OF_ALL_RANKS: "4"})
    assert af.default_device() == "cpu"


def test_lines_do_not_depend_on_how_the_bytes_arrive():
    data, rng = b"a\r\n\nbar 1\rbar 2\r\xff\r\r\nend", random.Random(0)
    for _ in range(200):
        written = []
        lines = LineBuffer("> ", written.append)
        cuts = [0, *sorted(rng.sample(range(1, len(data)), rng.randrange(12))), len(data)]
        for start, end in itertools.pairwise(cuts):
            lines.feed(data[start:end])
        lines.flush()
        assert b"".join(written) == b"> a\r\n> \n> bar 1\r> bar 2\r> \xff\r> \r\n> end\n"
        assert all(piece.startswith(b"> ") and piece[-1] in b"\r\n" for piece in written)


def test_only_a_rank_that_saves_after_sigterm_outlasts_the_timeout():
    def deadline(number=signal.SIGTERM):
        return KillDeadline(number, sent_at=100, shutdown_timeout=5, grace=30, at_most=4)

    assert deadline().passed(103, saving=False) is None
    assert "4s (as a rank failed); set `grace`" in deadline().passed(104, saving=False)
    assert "after 4s" in deadline(signal.SIGINT).passed(104, saving=True)
    assert "grace period of 30s" in deadline().passed(130, saving=True)
    slow = deadline()
    assert slow.passed(129, saving=True) is None
    assert slow.passed(131, saving=False) is None  # it has saved, and may yet flush its files
    assert slow.passed(133, saving=False) is not None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_given_grace_outlasts_the_timeout_and_each_kill_names_its_setting(number):
    def deadline():
        return KillDeadline(number, sent_at=100, shutdown_timeout=5, grace=60, at_most=math.inf)

    assert "7.5s (AIOFLOW_SHUTDOWN_TIMEOUT and 2.5s)" in deadline().passed(108, saving=False)
    assert deadline().passed(161, saving=False, given_grace=True) is None  # it says where it is
    assert "60s; `grace` or --grace" in deadline().passed(163, saving=False, given_grace=True)


def test_ranks_that_gave_up_on_their_job_say_so():
    ranks = RankOutcomes()
    ranks.stopping = True
    for rank, remark in enumerate(["; gave up; why", "", "; gave up; why"]):
        ranks.reported(rank, stopped(signal.SIGINT, None, remark))
    notes = ranks.other_failures(stopped(signal.SIGINT, None))
    assert notes == "ranks 0, 2 had to be ended: gave up; why\n"


def failed(message, *blames):
    return Outcome(status="failed", exit_code=1, error=Failure("E", message, "at\n", blames=blames))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_chain_of_blame_leads_to_its_cause_in_any_order(order):
    outcomes, ranks = [failed("a", 1), failed("b", 2), failed("c")], RankOutcomes()
    for rank in order:
        ranks.reported(rank, outcomes[rank])
        cause = ranks.cause(final=False)
        assert cause is None or cause.error.rank == 2
    assert cause.error.message == "c"


@pytest.mark.parametrize(
    "message",
    [
        "[gloo/transport/tcp/pair.cc:553] Connection closed by peer",
        "in the callback: CollectiveError: all_reduce failed: rank 1 was killed or crashed",
    ],
)
def test_a_connection_that_torch_has_lost_is_not_the_cause(message):
    ranks = RankOutcomes()
    ranks.reported(0, failed(message))
    assert ranks.cause(final=False) is None
    assert ranks.cause(final=True).error.rank == 0
    ranks.ended(1, -signal.SIGKILL)
    assert ranks.cause(final=False).error.rank == 1
    assert ranks.other_failures(ranks.cause(final=False)) == f"rank 0 then failed: E: {message}\n"


def test_blame_for_a_rank_that_has_no_failure_of_its_own():
    ranks = RankOutcomes()
    ranks.reported(0, failed("rank 1 never came", 1))
    assert ranks.cause(final=False) is None
    ranks.stopping = True
    ranks.reported(1, stopped(signal.SIGTERM, None))
    ranks.ended(1, -signal.SIGKILL)
    assert ranks.cause(final=True).error.rank == 0
    assert ranks.other_failures(ranks.cause(final=True)) == ""


@pytest.mark.parametrize("stopping", [False, True])
def test_losing_a_rank_that_chose_to_exit_is_deliberate(stopping):
    ranks = RankOutcomes()
    ranks.stopping = stopping
    ranks.reported(1, Outcome(status="ok", exit_code=0))
    assert ranks.is_deliberate(failed("rank 1 is exiting", 1).error) is not stopping
    assert not ranks.is_deliberate(failed("no disk").error)


def test_other_ranks_may_finish_saving_when_one_exits_after_sigusr1(load, monkeypatch):
    monkeypatch.setattr("aioflow.jobs.ranks.attempt.time", SimpleNamespace(monotonic=lambda: 0))
    config, view = load("ranks: 2"), SimpleNamespace(show_error=print)
    attempt = Attempt(plan(config), config, None, view, lambda _: None, restarts=0, began=None)
    exited = Outcome(status="failed", exit_code=1, error=Failure.of(SystemExit(1)))
    attempt.receive_signal(signal.SIGUSR1)
    attempt._step()
    attempt._handle(Event("outcome", 1, exited))
    attempt._schedule_stop()
    assert attempt._timers == {attempt._stop_survivors: config.grace}


def test_ranks_that_blame_each_other_and_a_crash_at_exit():
    ranks = RankOutcomes()
    ranks.reported(1, failed("mismatch", 0, 1))
    ranks.reported(0, failed("mismatch", 0, 1))
    ranks.reported(2, Outcome(status="ok", exit_code=0))
    ranks.ended(2, -signal.SIGABRT)
    assert ranks.other_failures(ranks.cause(final=False)) == (
        "rank 0 failed in the same way\n"
        "rank 2 then failed: the process was killed by SIGABRT after its job had returned\n"
    )


def test_a_collective_error_is_found_inside_other_exceptions():
    wrapper = RuntimeError("step failed")
    wrapper.__cause__ = af.CollectiveError("gone", (3,))
    assert Failure.of(ExceptionGroup("tasks", [wrapper])).blames == (3,)
    assert Failure.of(ValueError()).blames == ()


def test_a_headline_does_not_end_in_the_colon_of_a_list():
    failure = Failure("Mismatch", "the ranks differ:\n  rank 0: barrier", "at\n")
    assert failure.headline() == "Mismatch: the ranks differ"
