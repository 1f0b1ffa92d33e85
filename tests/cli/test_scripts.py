"""`aioflow run` in place of torchrun: scripts, their arguments, restarts and signals."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tests.cli.conftest import LIMIT, Finished, inherited

AWKWARD = [
    b"\xff\xfe",
    b"",
    b":",
    b"-n",
    b"--",
    b"--json",
    b"-h",
    b"a 'b' \"c\" $d `e`\n\\",
    b"x" * 90_000,
]
ECHO = "import os, sys; print([os.fsencode(each) for each in sys.argv[1:]])"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1"]


def script(cli, source, name="train.py"):
    (cli.folder / name).parent.mkdir(exist_ok=True)
    (cli.folder / name).write_text(textwrap.dedent(source))
    return name


def printed(done, rank):
    assert done.code == 0, done.err
    return re.findall(rf"^\[rank {rank}\] (.*)", done.out, re.MULTILINE)


@pytest.fixture(autouse=True)
def hangups_are_not_ignored():
    """Under nohup, the launcher would inherit that they are."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture(params=["mpiexec", "no MPI", "hosts"])
def two_ranks(request, cli):
    """Options and variables for each way to start them. The stand-in for ssh stays here."""
    if request.param == "hosts":
        ssh = '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift; exec sh -c "$*"\n'
        (path := cli.folder / script(cli, ssh, "ssh")).chmod(0o755)
        env = {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(path), "HYDRA_IFACE": "lo"}
        return ["--hosts", "127.0.0.2,127.0.0.3"], env
    if request.param == "no MPI":
        script(cli, "import sys; sys.modules['mpi4py'] = None", "site/sitecustomize.py")
        return ["--ranks", "2"], {"PYTHONPATH": str(cli.folder / "site")}
    return ["--ranks", "2"], {}


def test_arguments_variables_and_signals_reach_every_rank(cli, two_ranks):
    source = f"""
        {ECHO}
        import signal, time
        names = "RANK GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
        print(*map(os.environ.get, names))
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
            signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
        if "PMI_RANK" in os.environ:
            import mpi4py.MPI  # which must not have replaced those handlers
        print("ready")
        while not os.path.exists("finish"):
            time.sleep(0.02)
    """
    options, env = two_ranks
    with (cli.folder / "out").open("wb") as out:
        arguments = map(os.fsdecode, AWKWARD * 2)
        running = cli.start("run", *options, script(cli, source), *arguments, env=env, stdout=out)

    def wait_for_both(line):
        deadline = time.monotonic() + LIMIT
        while (cli.folder / "out").read_text().count(f"] {line}\n") < 2:
            assert time.monotonic() < deadline, line
            with pytest.raises(subprocess.TimeoutExpired):
                running.process.wait(0.02)

    wait_for_both("ready")
    for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
        running.signal(number)
        wait_for_both(f"got {number:d}")
    (cli.folder / "finish").touch()
    done = running.finish()
    done.out = (cli.folder / "out").read_text()
    port = printed(done, 0)[1].split()[-1]
    for rank in range(2):
        place = f"{rank} 2 127.0.0.2" if "--hosts" in options else "0 1 127.0.0.1"
        assert printed(done, rank)[:2] == [repr(AWKWARD * 2), f"{rank} {place} {int(port)}"]


def test_a_script_may_succeed_without_returning(cli, two_ranks):
    source = """
        import os, sys
        if os.environ["RANK"] == "0":
            os._exit(0)
        os.execv(sys.executable, [sys.executable, "-c", "print('replaced')"])
    """
    options, env = two_ranks
    done = cli("run", *options, "--max-restarts", 1, script(cli, source), env=env)
    assert (printed(done, 1), done.err) == (["replaced"], "")


def test_a_survivor_saves_after_a_failure_and_open_files_are_flushed(cli, two_ranks):
    source = """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(log.write("saved")))
        log = open(f"log{os.environ['RANK']}", "w")
        while not os.path.exists("log1") or os.environ["RANK"] == "1":
            time.sleep(0.02)
        log.write("failed")
        raise OSError("no disk")
    """
    options, env = two_ranks
    done = cli("run", *options, script(cli, source), env=env)
    assert done.code == 1
    assert done.err.startswith("error: rank 0 failed: OSError: no disk")
    assert "[mpiexec]" not in done.err
    assert [(cli.folder / f"log{rank}").read_text() for rank in range(2)] == ["failed", "saved"]


def test_two_hosts_in_network_namespaces(cli):
    probe = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call(probe):
        pytest.skip("this machine gives no namespaces")
    source = f"""
        {ECHO}
        import socket, torch, torch.distributed as dist, aioflow as af, aioflow.torch
        dist.init_process_group("gloo")
        for backend in "gloo", "aioflow":
            values = torch.full([1 << 18], dist.get_rank() + 1)
            dist.all_reduce(values, group=dist.new_group(backend=backend))
            print(values.unique().tolist())
        print(af.dist.all_gather_object(socket.gethostname()).result())
        if dist.get_rank() == 0:
            os._exit(0)  # which the other host cannot see
    """
    tool = Path(__file__).parents[2] / "tools/two-hosts"
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    done = subprocess.run(
        [tool, script(cli, source), *AWKWARD],
        cwd=cli.folder,
        env=os.environ | {"SLOTS": "1", "PATH": path},
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    for rank in range(2):
        lines = printed(Finished(done.returncode, done.stdout, done.stderr), rank)
        assert lines == [repr(AWKWARD), "[3]", "[3]", "['af2', 'af3']"]


def test_the_script_finds_what_it_would_under_torchrun_and_srun(cli):
    source = """
        import os, sys
        facts = *os.environ, sys.path[0], *sys.argv, __file__, type(__builtins__).__name__
        with open(f"facts{os.environ['RANK']}", "w") as file:
            file.write("\\n".join(facts))
    """
    (cli.folder / "link.py").symlink_to(script(cli, source, "real/train.py"))

    def facts():
        found = set((cli.folder / "facts1").read_text().splitlines())
        (cli.folder / "facts1").unlink()
        return found

    subprocess.run([*TORCHRUN, "link.py"], cwd=cli.folder, env=inherited(), check=True)
    theirs = facts()
    assert {"GROUP_RANK", str(cli.folder / "real")} <= theirs
    srun = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    for options, env in (["--ranks", 2], {}), ([], srun):
        assert cli("run", *options, "link.py", env=env).code == 0
        assert theirs - facts() == set()


def test_torchrun_keeps_its_count_of_restarts_and_its_port(cli):
    name = script(cli, "import os; print(os.environ['TORCHELASTIC_RESTART_COUNT'])")
    env = {"TORCHELASTIC_RUN_ID": "theirs", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"TORCHELASTIC_RESTART_COUNT": "3", "RANK": "0", "MASTER_PORT": "29500"}
    assert cli("run", name, env=env | {"WORLD_SIZE": "1"}).out.startswith("3\n")
    assert printed(cli("run", name, env=env | {"WORLD_SIZE": "2"}), 0) == ["3"]
    done = cli("run", "--master-port", 29501, name, env=env | {"WORLD_SIZE": "2"})
    assert (done.code, "torchrun listens on port 29500" in done.err) == (2, True)


def test_a_module_and_a_configs_arguments(cli):
    script(cli, f"{ECHO}; print(__name__, __package__)", "pkg/__main__.py")
    assert cli("run", "-m", "pkg", "--ranks").out.startswith("[b'--ranks']\n__main__ pkg\n")
    config = cli.write_job(ECHO, "argv: [--lr, 1.10, '']", entry="job.py")
    assert cli("run", config).out.startswith("[b'--lr', b'1.10', b'']\n")
    assert printed(cli("run", config, "--ranks", 2, "--", "--json"), 1) == ["[b'--json']"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--ranks 2 trian.py", "no such file: trian.py; did you mean 'train.py'"),
        ("--ranks 2 --max-restarts 1 -m missing.train", "no module named 'missing'"),
        ("--ranks 0 train.py", "--ranks: ranks must be a whole number, 1 or more"),
        ("--max-restarts -1 train.py", "max_restarts must be a whole number, 0 or more"),
        ("--grace soon train.py", "grace must be a positive duration"),
        ("--ranks 2 --master-port {port} train.py", "cannot use port {port}"),
    ],
)
def test_bad_input_exits_before_any_work(cli, arguments, cause):
    script(cli, "print('ran')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("run", *arguments.format(port=port).split())
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert cause.format(port=port) in done.err


def test_a_taken_port_under_another_launcher(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(taken.getsockname()[1])}
        done = cli("run", script(cli, "print('ran')"), env=env)
    assert (done.code, done.out, "cannot use port" in done.err) == (2, "", True)


def test_torchruns_options_are_answered_with_ours(cli):
    done = cli("run", "--json", "--nproc_per_node=2", script(cli, "print('ran')"))
    message = "--nproc_per_node is an option of torchrun's; use --ranks"
    assert (done.code, done.json["error"]["message"]) == (2, message)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train", "a script needs .py"),
        ("train a", "if it is a script, end its name in .py"),
        ("--ranks 2 python train.py --lr 1", "leave out 'python'"),
        ("/usr/bin/python3.12 -m train", "leave out '/usr/bin/python3.12'"),
    ],
)
def test_a_command_that_is_not_a_script_gets_advice(cli, arguments, advice):
    script(cli, "print('ran')", "train")
    done = cli("run", "--json", *arguments.split())
    assert (done.code, advice in done.json["error"]["message"]) == (2, True), done.err


TRAINING = """
import argparse, os, signal
import torch, torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--die-at", type=int)
die_at, restarts = parser.parse_args().die_at, os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
weights, start = torch.randn(4), 0
if restarts == "1":
    weights, start = torch.load("checkpoint")
for step in range(start, 6):
    if (step, rank, restarts) == (die_at, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    torch.manual_seed(2 * step + rank)
    loss = (torch.randn(8, 4) @ weights.requires_grad_() - 1).square().mean()
    loss.backward()
    dist.all_reduce(weights.grad)
    weights = weights.detach() - 0.05 * weights.grad
    os.write(1, f"loss {rank} {step} {loss.item()} {weights.tolist()}\\n".encode())
    if (step, rank) == (1, 0):
        torch.save((weights, step + 1), "checkpoint")
dist.barrier()
dist.destroy_process_group()
"""


def test_a_restarted_run_has_the_losses_and_weights_of_torchruns_unbroken_one(cli):
    name = script(cli, TRAINING)
    theirs = subprocess.check_output([*TORCHRUN, name], cwd=cli.folder, text=True, timeout=LIMIT)
    (cli.folder / "checkpoint").unlink()
    options = "--ranks", 2, "--max-restarts", 1, "--log-dir", "logs", "--json"
    done = cli("run", *options, name, "--die-at", 4, env={"OMP_NUM_THREADS": "1"})
    assert (done.code, done.json["restarts"]) == (0, 1), done.err
    assert "the process was killed by SIGKILL" in done.err
    assert len(theirs.splitlines()) == 12
    assert set(re.findall(r"\] (loss .*)", done.out)) == set(theirs.splitlines())
    for log, steps in ("rank-1.log", "0123"), ("rank-1.restart-1.log", "2345"):
        assert re.findall(r"loss 1 (\d)", (cli.folder / "logs" / log).read_text()) == list(steps)


def test_hydra_accelerate_and_the_trainer_run_as_they_are(cli):
    script(cli, "steps: 1", "conf/config.yaml")
    source = """
        import hydra, torch, transformers
        from accelerate import Accelerator

        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(config):
            arguments = transformers.TrainingArguments(
                "out", max_steps=config.steps, use_cpu=True, report_to=[], save_strategy="no"
            )
            sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
            rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 4))]
            steps = transformers.Trainer(model, arguments, train_dataset=rows).train().global_step
            sums = Accelerator(cpu=True).gather(model.lm_head.weight.detach().sum()[None])
            print("\\ntrained", steps, len(sums), len(set(sums.tolist())))

        main()
    """
    done = cli("run", "--ranks", 2, script(cli, source), "steps=2", env={"HF_HUB_OFFLINE": "1"})
    assert "trained 2 2 1" in printed(done, 1)


def test_restarts_run_out_and_never_follow_a_timeout_or_ctrl_c(cli):
    fail = script(cli, "import os; raise OSError(os.environ['TORCHELASTIC_RESTART_COUNT'])")
    done = cli("run", "--max-restarts", 2, "--json", fail)
    assert (done.code, done.json["restarts"], done.json["error"]["message"]) == (1, 2, "2")
    sleep = script(cli, "import time; print('ready'); time.sleep(100)")
    done = cli("run", "--max-restarts", 2, "--json", "--set", "timeout=100ms", sleep)
    assert (done.code, done.json["restarts"]) == (124, 0)
    for number in signal.SIGINT, signal.SIGHUP:
        running = cli.start("run", "--max-restarts", 2, "--json", sleep)
        running.wait_for("ready")
        running.signal(number)
        done = running.finish()
        assert (done.code, done.json["restarts"]) == (128 + number, 0)
        assert number.name in done.err


@pytest.mark.parametrize("handler", ["None", "sys.exit(atexit.register(time.sleep, 100) and 0)"])
def test_a_sigterm_handler_gets_the_grace_period_and_no_more(cli, handler):
    source = f"""
        import atexit, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: {handler})
        print("ready")
        time.sleep(100)
    """
    env = {"AIOFLOW_SHUTDOWN_TIMEOUT": "100"}
    running = cli.start("run", "--grace", "200ms", script(cli, source), env=env)
    running.wait_for("ready")
    running.signal(signal.SIGTERM)
    done = running.finish()
    assert done.code == 128 + signal.SIGTERM
    assert "rank 0 had to be killed after the grace period of 0.2s; `grace`" in done.err


SAVES_WHEN_INTERRUPTED = """
import os, time
if os.environ["RANK"] == "0":
    try:
        print("ready")
        time.sleep(100)
    except KeyboardInterrupt:
        print("saving")
        open("gate").read()
        print("saved")
"""


def interrupt_a_saver(cli, number, ranks, *options, shutdown_timeout):
    os.mkfifo(cli.folder / "gate")
    name = script(cli, SAVES_WHEN_INTERRUPTED)
    env = {"AIOFLOW_SHUTDOWN_TIMEOUT": shutdown_timeout}
    running = cli.start("run", "--ranks", ranks, *options, name, env=env)
    running.wait_for("[rank 0] ready" if ranks > 1 else "ready")
    running.signal(number)
    return running


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
def test_a_given_grace_covers_saving_after_an_interrupt(cli, number, ranks):
    running = interrupt_a_saver(cli, number, ranks, "--grace", "10m", shutdown_timeout="0")
    running.wait_for("[rank 0] saving" if ranks > 1 else "saving")
    (cli.folder / "gate").write_text("")
    done = running.finish()
    assert (done.code, "saved\n" in done.out) == (128 + number, True)


@pytest.mark.parametrize(
    ("options", "shutdown_timeout", "setting"),
    [([], "0.2", "(AIOFLOW_SHUTDOWN_TIMEOUT"), (["--grace", "0.2"], "100", "0.2s; `grace` or")],
)
def test_a_save_that_is_cut_short_names_the_setting(cli, options, shutdown_timeout, setting):
    running = interrupt_a_saver(cli, signal.SIGINT, 2, *options, shutdown_timeout=shutdown_timeout)
    done = running.finish()
    assert done.code == 128 + signal.SIGINT
    assert re.search(f"had to be .*{re.escape(setting)}", done.err), done.err


NESTING = """
import os, subprocess, sys
import aioflow as af
if sys.argv[1] == "inner":
    rows = [batch.item() for batch in af.data.Loader(range(4), batch_size=1)]
    if sys.argv[2] == "gather":
        rows = af.dist.all_gather_object(rows).result()
    os.write(1, f"inner {af.dist.rank()} {rows}\\n".encode())
elif af.dist.rank() == 0:
    for command in sys.argv[1:]:
        subprocess.run(command, shell=True, check=True, close_fds="--ranks 1" in command)
"""
RUN = f"{shlex.quote(sys.executable)} -m aioflow_cli run"


def inner_lines(done):
    assert done.code == 0, done.err
    return sorted(re.findall(r"inner (\d .*)", done.out))


def test_a_run_that_a_rank_starts_is_a_job_of_its_own(cli, two_ranks):
    options, env = two_ranks
    commands = [f"{RUN} --ranks {count} train.py inner gather" for count in (1, 2)]
    done = cli("run", *options, script(cli, NESTING), *commands, env=env)
    assert inner_lines(done) == ["0 [[0, 1, 2, 3]]", "0 [[0, 2], [1, 3]]", "1 [[0, 2], [1, 3]]"]


@pytest.mark.parametrize(
    "launcher",
    [[str(Path(sys.executable).with_name("mpiexec")), "-n", "2"], [*TORCHRUN, "--no-python"]],
    ids=["mpiexec", "torchrun"],
)
def test_a_launcher_that_a_rank_starts_still_places_its_own_ranks(cli, launcher):
    command = f"{shlex.join(launcher)} {RUN} train.py inner alone"
    done = cli("run", "--ranks", 2, script(cli, NESTING), command)
    assert inner_lines(done) == ["0 [0, 2]", "1 [1, 3]"]


@pytest.mark.parametrize(
    ("answer", "restarts"), [("sys.exit(1)", 0), ("os._exit(1)", 0), ("1 / 0", 1)]
)
def test_no_restart_follows_an_exit_after_sigusr1(cli, answer, restarts):
    source = f"""
        import os, signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: {answer})
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("ready")
            time.sleep(100)
    """
    running = cli.start("run", "--max-restarts", 1, "--json", script(cli, source))
    running.wait_for("ready")
    running.signal(signal.SIGUSR1)
    done = running.finish()
    assert (done.code, done.json["restarts"]) == (1 - restarts, restarts)
