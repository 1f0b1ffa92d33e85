"""`aioflow inspect`, `top` and `session reset`, against other processes."""

import io
import json
import os
import pty
import select
import signal
import termios

import pytest
from rich.console import Console

from aioflow_cli.views.monitor import activities
from tests.support import LIMIT, REAL_GPU, SIMULATOR_PATH

pytestmark = pytest.mark.usefixtures("runtime_dir")

MIB = 1 << 20
HOSTILE = "[red]x[/]\x1b[2J:smile:\né"
SHOWN = "[red]x[/]\\x1b[2J:smile:\\né"
STALLED = f"""
    name = {HOSTILE!a}
    big, thing = af.ones(1 << 20, dtype=af.float32), af.Resource(name)
    af.synchronize()
    af.submit(hold, writes=[thing], stream=af.Stream(name=name), name=name)
    held.acquire()
    for _ in range(30):
        af.submit(int, reads=[thing], name="follower")
    pause()
"""


def report(finished, code=0):
    assert finished.code == code, finished.err
    return json.loads(finished.out)


def test_every_view_of_a_stalled_job_prints_names_as_text(cli, start_job):
    job = start_job(STALLED, "[b]job.py")
    job.paused()
    commands = ["sessions", "threads --stacks", "streams", "instructions", "memory"]
    running = [cli.start("inspect", *command.split()) for command in commands]
    running += [
        cli.start("top"),
        cli.start("inspect", "threads", env={"PYTHONIOENCODING": "ascii"}),
    ]
    finished = [each.finish() for each in running]
    for each in finished:
        assert (each.code, each.err) == (0, "")
        assert "\x1b" not in each.out and "[b]job.py" in each.out and str(job.pid) in each.out
    sessions, threads, streams, instructions, memory, top, in_ascii = (f.out for f in finished)
    assert " 31 " in sessions
    assert all(SHOWN in each for each in (threads, streams, top))
    assert "release.wait()" in threads and "release.wait()" not in in_ascii
    assert "of at most" in threads
    _, _, root, followers = instructions.splitlines()
    line = os.path.basename(job.line("af.submit(hold"))
    assert SHOWN in root and "running" in root and f" {line}" in root
    assert "follower x30 " in followers and f"(resource {SHOWN})" in followers
    assert "4.0 MiB" in memory and os.path.basename(job.line("big, thing")) in memory


def test_the_json_of_each_topic(cli, start_job):
    job, other = start_job(STALLED), start_job("af.session(); pause()", "other.py")
    job.paused(), other.paused()
    topics = ["sessions", "threads", "streams", "instructions", "memory"]
    running = [cli.start("inspect", topic, "--json", "--pid", job.pid) for topic in topics]
    found = {}
    for topic, command in zip(topics, running, strict=True):
        (session,) = report(command.finish())["sessions"]
        found[topic] = session.pop(topic)
        assert session.pop("max_threads") > session.pop("stream_threads") > 0
        assert session == {
            "pid": job.pid,
            "name": "job.py",
            "rank": 0,
            "resets": 0,
            "status": "ok",
            "problem": None,
            "pending": 31,
        }

    def fields(record):
        return " ".join(record)

    assert (
        fields(found["sessions"]) == "age_seconds cpu_percent resident threads running per_second"
    )
    assert fields(found["threads"][0]) == (
        "tid name owner stream state cpu_percent cpu_seconds instruction stack"
    )
    assert found["threads"][0]["stack"][-1]["function"] == "pause"
    assert fields(found["streams"][0]) == (
        "id name device owner made_at pending running ready completed "
        "threads per_second busy_percent"
    )
    assert fields(found["instructions"][0]) == "id name issued_at state stream seconds waits_for"
    assert found["instructions"][0]["name"] == HOSTILE
    assert fields(found["memory"]) == "host queued devices holders"


def test_activities_of_every_kind_show_beside_sessions_and_streams(cli, start_job):
    source = f"""
        import numpy
        from aioflow.runtime import hooks
        mill = dict(name={HOSTILE!a}, turns=numpy.int64(1234), wait_seconds=0.0025, on=True)
        mill |= dict(held_bytes=1 << 20, mean=2.5, rate=float("nan"), note="[b]x")
        hooks.activities["mills"] = lambda: [mill, dict(name="other", extra=7)]
        hooks.activities["idle"] = list
        hooks.activities["broken"] = lambda: 1 / 0
        af.session()
        pause()
    """
    job = start_job(source)
    job.paused()
    commands = ["inspect sessions --json", "inspect streams --json", "inspect sessions"]
    running = [cli.start(*command.split()) for command in [*commands, "inspect streams", "top"]]
    for command in running[:2]:
        (session,) = report(command.finish())["sessions"]
        mill, other = session["mills"]
        assert (mill["name"], mill["turns"], mill["rate"]) == (HOSTILE, 1234, None)
        assert (other, session["idle"], session["broken"]) == (
            {"name": "other", "extra": 7},
            [],
            None,
        )
    for command in running[2:]:
        finished = command.finish()
        assert (finished.code, finished.err) == (0, "")
        lines = [" ".join(line.split()) for line in finished.out.splitlines()]
        start = lines.index("mills turns wait on held bytes mean rate note extra")
        assert lines[start + 1 : start + 3] == [
            f"{SHOWN} 1,234 2.5ms yes 1.0 MiB 2.5 - [b]x -",
            "other - - - - - - - 7",
        ]


def test_streaming_functions_show_among_the_batchers(cli, start_job):
    job = start_job("""
        @af.batched()
        def classify(items):
            return items
        @af.streaming(max_size=1, max_buffer=2)
        def generate(active):
            active[0].emit("token")
        async def main():
            await classify(0)
            reader = generate(0)
            await anext(reader)
            waiting = asyncio.create_task(anext(generate(1)))
            while generate.stats().emitted < 3 or not generate.stats().queued:
                await asyncio.sleep(0.001)
            pause()
        asyncio.run(main())
    """)
    job.paused()
    top = cli.start("top")
    classify, generate = job.look("streams")["batchers"]
    assert " ".join(classify) == (
        "name queued running batches mean_size mean_wait_seconds longest_wait_seconds "
        "mean_run_seconds requests failed cancelled refused retries made_at"
    )
    assert set(generate) == {*classify, "paused", "emitted"}
    figures = "queued", "running", "paused", "batches", "emitted"
    assert [generate[each] for each in figures] == [1, 1, 1, 3, 3]
    assert ["generate", "1", "1", "3"] in [row.split()[:4] for row in top.finish().out.splitlines()]


@pytest.mark.parametrize("max_rows", [None, 1])
def test_activities_fit_a_narrow_terminal(max_rows):
    record = {"name": "n" * 70} | {f"figure_{n}": 100_000 + n for n in range(10)}
    console = Console(width=60, file=io.StringIO())
    console.print(*activities.activity_tables({"mills": [record]}, max_rows))
    text = console.file.getvalue()
    shown = [n for n in range(10) if f"100,00{n}" in text]
    assert shown == list(range(3 if max_rows else 10))
    assert not max_rows or len(text.splitlines()) == 2


def test_with_no_session_and_with_an_unknown_pid(cli):
    commands = [("inspect", "threads"), ("top",), ("session", "reset")]
    for none, unknown in [(cli.start(*c), cli.start(*c, "--pid", os.getpid())) for c in commands]:
        assert vars(none.finish()) == {
            "code": 0,
            "out": "No aioflow session is running.\n",
            "err": "",
        }
        finished = unknown.finish()
        assert finished.code == 1
        assert finished.err.startswith(f"error: process {os.getpid()} has no aioflow session")
    assert report(cli("inspect", "sessions", "--json")) == {"sessions": []}
    assert "no process" in report(cli("inspect", "memory", "--json", "--pid", 2**40), 1)["error"]


def test_bad_usage(cli):
    commands = ["inspect thread", "top --interval nan", "session reset --timeout -1"]
    commands += ["session reset --all --pid 1", "inspect instructions --limit 0"]
    for running in [cli.start(*command.split()) for command in commands]:
        finished = running.finish()
        assert finished.code == 2 and "Traceback" not in finished.err


def test_looking_loads_no_numpy(cli):
    imports = cli("inspect", "memory", env={"PYTHONPROFILEIMPORTTIME": "1"}).err.split()
    assert "aioflow.monitor.client.sampler" in imports and "numpy" not in imports


def test_gpus_need_no_session_and_withheld_figures_are_unknown(cli, fake_nvml):
    env = fake_nvml | {"FAKE_NVML_PID": str(os.getpid())}
    found = report(cli("inspect", "memory", "--json", env=env))
    assert (found["sessions"], found["gpu_problem"]) == ([], None)
    whole, guarded, lost = found["gpus"]
    runner, stranger = whole.pop("processes")
    assert whole == {
        "index": 0,
        "uuid": "GPU-fake-0",
        "name": "Fake [bold]0",
        "pci_bus_id": "00000000:02:00.0",
        "utilization_percent": 87,
        "used": 3072 * MIB,
        "total": 16384 * MIB,
    }
    assert (runner["pid"], runner["used"], runner["ours"]) == (os.getpid(), 2048 * MIB, False)
    assert stranger == {"pid": 4194305, "used": None, "ours": False, "name": None}
    assert [guarded[key] for key in ("used", "total", "utilization_percent", "processes")] == [
        None
    ] * 4
    assert set(lost.values()) == {2, None}

    lines = cli("inspect", "memory", env=env | {"FAKE_NVML_OLD": "1"}).out.splitlines()
    assert lines[3].split()[:8] == ["0", "Fake", "[bold]0", "3.5", "GiB", "16.0", "GiB", "87%"]
    assert lines[4].split()[3:6] == ["unknown"] * 3


def test_without_a_working_driver_it_says_so(cli, fake_nvml):
    finished = cli("inspect", "memory", env=fake_nvml | {"FAKE_NVML_INIT": "9"})
    assert finished.code == 0
    assert "No GPU figures: the NVIDIA driver cannot be used: Driver Not Loaded" in finished.out


@pytest.mark.skipif(REAL_GPU, reason="the fake NVML mirrors the simulated GPUs")
def test_devices_are_matched_to_gpus_by_address(cli, start_job, fake_nvml):
    source = """
        kept = af.ones(1 << 20, dtype=af.float32, device="cuda:1")
        af.synchronize()
        pause()
    """
    job = start_job(source, PYTHONPATH=SIMULATOR_PATH)
    job.paused()
    env = fake_nvml | {"FAKE_NVML_PID": str(job.pid)}
    found = report(cli("inspect", "memory", "--json", env=env))
    memory = found["sessions"][0]["memory"]
    assert memory["devices"][1:] == [{"device": "cuda:1", "live": 4 * MIB, "cached": 0, "gpu": 0}]
    assert [(each["device"], each["bytes"]) for each in memory["holders"]] == [("cuda:1", 4 * MIB)]
    ours = found["gpus"][0]["processes"][0]
    assert (ours["pid"], ours["ours"], ours["name"]) == (job.pid, True, "job.py")
    assert [each["device"] for each in job.look("streams")["streams"]] == ["cuda:1"]
    assert "Fake [bold]0" in cli("top", env=env).out


def test_reset_reports_before_and_after_and_must_know_which(cli, start_job):
    first = start_job("af.sum(af.ones(1 << 20)).item(); pause()")
    second = start_job(STALLED, "stalled.py")
    first.paused(), second.paused()
    finished = cli("session", "reset")
    assert finished.code == 2 and f"{first.pid} (job.py)" in finished.err
    done, refused = report(cli("session", "reset", "--all", "--timeout", 0.1, "--json"), 1)[
        "sessions"
    ]
    if done["pid"] != first.pid:
        done, refused = refused, done
    assert (done["reset"], done["resets"], refused["reset"]) == (True, 1, False)
    assert done["before"]["threads"] > 0 and done["before"]["cached"] >= 8 * MIB
    assert (done["after"]["threads"], done["after"]["cached"]) == (0, 0)
    assert done["after"]["resident"] < done["before"]["resident"] - 4 * MIB

    finished = cli("session", "reset", "--pid", second.pid, "--timeout", 0)
    assert finished.code == 1 and "nothing was changed" in finished.err and SHOWN in finished.err
    finished = cli("session", "reset", "--pid", first.pid)
    assert finished.code == 0
    assert [line.split()[0] for line in finished.out.splitlines()[2:]] == ["before", "after"]


@pytest.mark.parametrize("ending", ["q", signal.SIGINT])
def test_top_on_a_terminal_redraws_and_gives_the_terminal_back(cli, start_job, ending):
    job = start_job("af.session(); pause(); af.submit(hold, name='newcomer'); pause()")
    job.paused()
    ours, theirs = pty.openpty()
    saved = termios.tcgetattr(theirs)

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], LIMIT)[0], seen
            seen += os.read(ours, 4096)

    try:
        env = {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
        top = cli.start("top", "--interval", 0.25, stdin=theirs, stdout=theirs, env=env)
        wait_for(b"job.py")
        job.resume()
        wait_for(b"newcomer")
        os.write(ours, b"q") if ending == "q" else top.signal(ending)
        wait_for(b"\x1b[?1049l")  # leaves the alternate screen
        assert vars(top.finish()) == {"code": 0, "out": "", "err": ""}
        assert termios.tcgetattr(theirs) == saved
    finally:
        os.close(ours)
        os.close(theirs)
