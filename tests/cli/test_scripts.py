"""`aioflow run` in place of torchrun: scripts, their arguments, restarts and signals."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.cli.conftest import LIMIT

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
        print("ready")
        while not os.path.exists("finish"):
            time.sleep(0.02)
    """
    options, env = two_ranks
    with (cli.folder / "out").open("wb") as out:
        arguments = map(os.fsdecode, AWKWARD * 2)
        running = cli.start("run", *options, script(cli, source), *arguments, env=env, stdout=out)

    def wait_for_both(line):
        while (cli.folder / "out").read_text().count(f"] {line}\n") < 2:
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
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--standalone",
    ]
    theirs = subprocess.check_output([*torchrun, name], cwd=cli.folder, text=True, timeout=LIMIT)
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


def test_a_sigterm_handler_gets_the_grace_period_and_no_more(cli):
    source = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: None)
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
