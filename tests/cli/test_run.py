import contextlib
import os
import pty
import re

import pytest

FIELDS = {
    "status",
    "result",
    "exit_code",
    "error",
    "name",
    "ranks",
    "seconds",
    "device",
    "device_fallback",
    "peak_host_memory",
    "peak_gpu_memory",
}


def frames_in(text):
    return re.findall(r'File ".*?([^/]+)", line \d+, in (\S+)', text)


def test_a_function_gets_its_arguments_environment_and_the_main_thread(cli):
    config = cli.write_job(
        """
        import os, threading
        import aioflow as af

        AT_IMPORT = os.environ["GREETING"]

        def main(lr, steps=1):
            ballast = b"x" * 200_000_000
            on_main = threading.current_thread() is threading.main_thread()
            grace = af.session().options.shutdown_timeout
            return [lr, steps, AT_IMPORT, on_main, os.getcwd(), grace]
        """,
        "name: demo\nargs: {lr: 1e-3}\ndevice: cpu\n"
        "env: {GREETING: no, AIOFLOW_SHUTDOWN_TIMEOUT: 7}\ntimeout: 900d",
    )
    done = cli("run", config, "--set", "args.steps=3", "--ranks", "1", "--json")
    record = done.json
    assert (done.code, done.err, record.keys()) == (0, "", FIELDS)
    assert record["result"] == [0.001, 3, "no", True, str(cli.folder), 7]
    assert (record["status"], record["name"], record["error"]) == ("ok", "demo", None)
    assert (record["device"], record["device_fallback"]) == ("cpu", None)
    assert 200e6 < record["peak_host_memory"] < 500e6


def test_an_async_function_in_a_package_beside_the_config(cli):
    config = cli.write_job("", entry="pack.train:main")
    package = cli.folder / "project/pack"
    package.mkdir()
    (package / "__init__.py").write_text("SCALE = 3")
    (package / "train.py").write_text(
        "import aioflow as af\nfrom . import SCALE\n"
        "async def main():\n"
        "    return {'t': af.arange(3) * SCALE, 'nan': float('nan'), 'i': af.submit(abs, -2)}\n"
    )
    assert cli("run", config, "--json").json["result"] == {"t": [0, 3, 6], "nan": None, "i": 2}


def test_a_script_runs_as_main_and_may_exit_with_zero(cli):
    done = cli.run_job("import sys\nprint(__name__, sys.argv[1:])\nsys.exit(0)", entry="job.py")
    assert done.out.startswith("__main__ []\n")
    assert (done.json["status"], done.json["result"]) == ("ok", None)


def test_variables_that_are_read_at_start_up_take_effect(cli):
    done = cli.run_job(
        """
        import os, sys

        def main():
            return [sys.flags.optimize, [name for name in os.environ if "RESTART" in name]]
        """,
        "env: {PYTHONOPTIMIZE: 1}",
    )
    assert done.json["result"] == [1, []]


def test_worker_processes_find_the_job_and_their_signals_stay_their_own(cli):
    done = cli.run_job(
        """
        import multiprocessing, signal

        def square(x):
            return x * x

        def main():
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start()
            child.terminate()
            child.join()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return [child.exitcode, pool.map(square, [2, 3])]
        """
    )
    assert (done.json["status"], done.json["result"]) == ("ok", [-15, [4, 9]])


def test_nothing_that_the_job_prints_spoils_the_last_line(cli):
    done = cli.run_job(
        """
        import atexit, ctypes, io, sys

        def main():
            atexit.register(print, "late", file=sys.stdout)
            print("no newline", end="")
            ctypes.CDLL(None).printf(b" from C")
            sys.stdout = io.StringIO()
            return "\\u2028\\N{ROCKET}\\udc80"
        """,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert done.json["result"] == "\u2028\N{ROCKET}\udc80"
    assert done.out.splitlines()[0] == "no newline from C"
    assert done.err == "late\n"


def test_a_failure_shows_the_users_frames_and_notes(cli):
    done = cli.run_job(
        """
        import asyncio

        def parse():
            try:
                {}["key"]
            except KeyError as error:
                failure = ValueError("bad [/red] \\x1b[2J")
                failure.add_note("a note")
                raise failure from error

        async def step():
            parse()

        async def main():
            async with asyncio.TaskGroup() as group:
                group.create_task(step())
        """
    )
    assert (done.code, done.json["status"]) == (1, "failed")
    assert done.json["error"]["type"] == "ExceptionGroup"
    for text in (done.err, done.json["error"]["traceback"]):
        assert frames_in(text) == [("job.py", name) for name in ("main", "parse", "step", "parse")]
        assert "a note" in text
    assert r"ValueError: bad [/red] \x1b[2J" in done.err


@pytest.mark.parametrize(
    ("kind", "use"), [("async def", "await af.submit(divide)"), ("def", "af.submit(divide)")]
)
def test_a_failed_instruction_fails_the_job_awaited_or_not(cli, kind, use):
    done = cli.run_job(
        f"""
        import aioflow as af

        def divide():
            return 1 / 0

        {kind} main():
            {use}
            return "fine"
        """
    )
    assert (done.code, done.json["result"]) == (1, None)
    assert done.json["error"]["type"] == "ZeroDivisionError"
    assert set(frames_in(done.err)) == {("job.py", "divide"), ("job.py", "main")}
    assert use in done.err
    assert done.err.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("source", "error", "shown"),
    [
        ("def main(:", "SyntaxError", 'job.py", line 1'),
        ("def main(): raise SystemExit(2)", "SystemExit", "error: the job exited with status 2"),
        ("async def main(): raise TimeoutError", "TimeoutError", "in main"),
    ],
)
def test_other_ways_to_fail_exit_1(cli, source, error, shown):
    done = cli.run_job(source, entry="job:main")
    assert (done.code, done.json["error"]["type"]) == (1, error)
    assert shown in done.err
    assert {file for file, _ in frames_in(done.err)} <= {"job.py"}


@pytest.mark.parametrize(
    ("entry", "config", "message"),
    [
        ("job.py:main", "args: [", "3: broken YAML"),
        ("job.py:main", "args:\n  rl: 1", r"3: main\(\) takes no argument 'rl'"),
        ("job.py:main", "device: tpu", "2: .*tpu"),
        ("job.py:main", "device: cuda:99", "2: .*cuda"),
        ("job.py:main", "env: {AIOFLOW_SHUTDOWN_TIMEOUT: x}", "2: .*AIOFLOW_SHUTDOWN_TIMEOUT"),
    ],
)
def test_a_bad_config_exits_2_before_any_work(cli, entry, config, message):
    done = cli.run_job("def main(lr=1): print('started')", config, entry)
    assert (done.code, done.json["status"], done.json.keys()) == (2, "invalid", FIELDS)
    assert re.fullmatch(f"error: project/job.yaml:{message}.*\n", done.err)
    assert done.json["error"]["message"] in done.err
    assert "started" not in done.out


def test_bad_usage_still_gives_json(cli):
    done = cli("run", "job.yaml", "--json", "--ranks", "many")
    assert (done.code, done.json["status"], done.json.keys()) == (2, "invalid", FIELDS)
    assert "--ranks" in done.err


PROGRESS_JOB = """
    import aioflow as af

    def main():
        with af.progress(total=2, label="[bold]fit") as bar:
            print("[/said]", end="", flush=True)
            bar.advance(2, loss=0.5)
        return {"path": "[/x] :smile: é"}
"""


def test_without_a_terminal_progress_and_the_summary_are_plain_text(cli):
    config = cli.write_job(PROGRESS_JOB, 'name: "[red]a\\e[2J"\ndevice: auto')
    done = cli("run", config, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.code == 0
    assert re.search(r"^\[bold\]fit: 2/2 \(100%\) \S+ loss=0.5$", done.err, re.MULTILINE)
    said, *rows = done.out.splitlines()
    summary = dict(row.split(maxsplit=1) for row in rows)
    assert said == "[/said]"
    assert list(summary) == ["job", "status", "time", "device", "result", "memory"]
    assert (summary["job"], summary["status"]) == (r"[red]a\x1b[2J", "ok")
    assert summary["result"] == '{"path": "[/x] :smile: é"}'
    assert re.fullmatch(r"cpu \(.+\)", summary["device"])


@pytest.mark.parametrize("streams", [("stdout", "stderr"), ("stderr",)])
def test_a_terminal_gets_a_bar_and_its_cursor_back(cli, streams):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": ""}
    running = cli.start_job(PROGRESS_JOB, env=environment, **dict.fromkeys(streams, theirs))
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    done, screen = running.finish(), shown.decode()
    assert done.code == 0
    assert re.search(r"\[bold\]fit.*━.*2/2 \(100%\) \S+ loss=0.5", screen)
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")
    assert "[/said]" in (screen if "stdout" in streams else done.out)


def test_a_reader_that_has_gone_does_not_change_the_exit_code(cli):
    reader, writer = os.pipe()
    os.close(reader)
    done = cli("run", cli.write_job("def main(): return 1"), stdout=writer)
    os.close(writer)
    assert (done.code, done.err) == (0, "")
