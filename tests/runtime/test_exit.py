import signal
import subprocess
import textwrap

import pytest

from tests.runtime.programs import GATES, outcome, run_file, run_script
from tests.support import LIMIT, python_command, run_python


def test_exit_keeps_to_its_order(tmp_path):
    done = run_script(
        tmp_path,
        """
        from aioflow.runtime import hooks
        os.dup2(1, 2)
        stats = af.session().stats
        hooks.release_memory.append(lambda: print("memory; threads:", stats().threads))
        print("flag:", af.is_shutting_down())
        af.submit(lambda: 1 / 0)
        af.submit(lambda _: print("work; flag:", af.is_shutting_down()), af.submit(until_exit))
        atexit.register(print, "handler")
        """,
        env={"PYTHONUNBUFFERED": "1"},
    )
    assert done.stdout.splitlines()[:5] == [
        "flag: False",
        "work; flag: True",
        "handler",
        "memory; threads: 0",  # the main one and the control socket's
        "aioflow: nobody awaited 1 failed instruction(s):",
    ]
    assert done.returncode == 0


def test_no_frame_is_inspected_once_the_flag_is_set(tmp_path):
    done = run_script(
        tmp_path,
        """
        inspected = []
        def audit(event, _):
            if event in ("sys._getframe", "sys._current_frames") and af.is_shutting_down():
                inspected.append(event)
        sys.addaudithook(audit)

        @af.op
        def double(x):
            return x * 2

        def late(*_):
            af.configure(stack_depth=4)
            with af.Stream():
                print(af.sum(double(af.ones(50_000)) + 1).item(), af.submit(abs, -1).result())
            print(inspected)
            sys._getframe()
            print(inspected.pop())

        af.submit(late, af.submit(until_exit))
        atexit.register(late)
        """,
    )
    assert outcome(done) == (0, ["150000.0 1", "[]", "sys._getframe"] * 2, "")


def test_a_backlog_many_times_the_memory_limit_finishes(tmp_path):
    done = run_script(
        tmp_path,
        """
        import psutil, resource
        af.configure(cores=2)
        x, total = af.ones(1 << 20, dtype=af.float64), af.zeros(1 << 20, dtype=af.float64)
        af.submit(until_exit, writes=[x], stream=af.Stream())
        af.submit(lambda: af.submit(int).result()).result()  # both threads, with their stacks
        limit = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        af.configure()
        steps = 5 * limit // (8 << 20)
        for step in range(steps):
            total += x * step
        af.submit(lambda a: print(a.min() == a.max() == sum(range(steps))), total)
        """,
    )
    assert outcome(done) == (0, ["True"], "")


def test_a_failure_during_the_drain_prints_its_issuing_line_and_keeps_the_status(tmp_path):
    done = run_script(
        tmp_path,
        """
        failed = af.submit(lambda _: {}["missing"], af.submit(until_exit))
        af.submit(print, failed)
        sys.exit(3)
        """,
    )
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.count("KeyError: 'missing'") == 1
    assert "failed = af.submit(lambda _:" in done.stderr.partition("was issued at:")[2]


def test_work_finishes_although_its_threads_had_not_started(tmp_path):
    done = run_script(
        tmp_path,
        """
        async def inner():
            return await af.submit(abs, -2, stream=af.Stream())

        def outer(_):
            return af.submit(lambda: inner()).result() + af.submit(inner).result()

        af.configure(cores=1)
        af.submit(print, af.submit(outer, af.submit(until_exit)), stream=af.Stream())
        """,
    )
    assert outcome(done) == (0, ["4"], "")


@pytest.mark.parametrize("kind", ["Thread", "Process"])
def test_an_instruction_can_still_use_an_executor(tmp_path, kind):
    done = run_script(
        tmp_path,
        f"""
        from concurrent.futures import {kind}PoolExecutor
        import multiprocessing
        multiprocessing.set_start_method("fork")  # the others would run this script again
        executor = {kind}PoolExecutor(1)
        executor.submit(int).result()  # Python 3.12.1 would not start its thread later
        af.submit(lambda _: print(executor.submit(str, "ran").result()), af.submit(until_exit))
        """,
    )
    assert outcome(done) == (0, ["ran"], "")


def test_atexit_handlers_run_work_if_registered_after_the_import_and_are_refused_before(tmp_path):
    done = run_script(
        tmp_path,
        """
        kept = af.ones(100_000)
        kept += 1
        af.session().reset()

        @atexit.register
        def after():
            print(af.sum(kept).item())
            af.submit(print, af.submit(asyncio.sleep, 0.01, "unawaited"), stream=af.Stream())
        """,
        before_import="""
        @atexit.register
        def before():
            af.synchronize()
            af.session().reset()
            print(kept.numpy().sum())
            for issue in (lambda: af.submit(print, "ran"), lambda: kept + 1):
                try:
                    issue()
                except af.ClosedError as error:
                    print(str(error).partition(";")[0])
        """,
    )
    refused = [f"{name} was issued after the session closed at exit" for name in ("print", "add")]
    assert outcome(done) == (0, ["200000.0", "unawaited", "200000.0", *refused], "")


def test_the_first_import_may_be_in_an_atexit_handler(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        textwrap.dedent("""
        import asyncio, atexit, concurrent.futures.thread

        @atexit.register
        def late():
            import aioflow as af
            af.submit(print, af.submit(asyncio.sleep, 0.05, af.is_shutting_down()))
        """)
    )
    assert outcome(run_file(script)) == (0, ["True"], "")


def test_finalizers_at_the_very_end_get_an_error_even_if_a_daemon_froze_inside_the_lock(tmp_path):
    done = run_script(
        tmp_path,
        """
        class Last:
            def __del__(self):
                af.synchronize()
                af.session().reset()
                try:
                    af.submit(int).result()
                except af.ClosedError:
                    print("refused", sys.is_finalizing(), self.tensor.numpy()[-1])

        last = Last()
        last.tensor, last.stream = af.ones(100_000) + 1, af.Stream()
        af.submit(int, stream=last.stream)
        """,
        before_import="""
        @atexit.register
        def freeze_a_daemon_inside_the_lock():
            from aioflow._platform import start_daemon
            from aioflow.runtime.session_state import lock
            names = {"lock": lock, "held": threading.Event(), "never": threading.Event()}
            # With globals of its own, or its frame would keep ours from being finalized.
            freeze = eval("lambda _: (lock.acquire(), held.set(), never.wait())", names)
            start_daemon(freeze, "frozen", print)
            names["held"].wait()
        """,
    )
    assert outcome(done) == (0, ["refused True 2.0"], "")


def test_a_thread_that_outlives_the_main_one_can_issue(tmp_path):
    done = run_script(
        tmp_path,
        """
        def outlive():
            threading.main_thread().join()
            print(af.is_shutting_down(), af.sum(af.ones(100_000)).item())
            af.submit(print, af.submit(asyncio.sleep, 0.01, "unawaited"), stream=af.Stream())

        threading.Thread(target=outlive).start()
        """,
    )
    assert outcome(done) == (0, ["True 100000.0", "unawaited"], "")


def test_daemon_threads_that_keep_issuing_end_quietly_and_hold_nothing_up(tmp_path):
    done = run_script(
        tmp_path,
        """
        def flood(wait):
            total = af.zeros(20_000)
            af.submit(started.release)
            while True:
                total += 1
                wait(total)

        started = threading.Semaphore(0)
        for wait in (id, af.Tensor.numpy):
            daemons.append(threading.Thread(target=flood, args=[wait], daemon=True))
            daemons[-1].start()
            started.acquire()
        """,
        before_import="""
        daemons = []
        atexit.register(lambda: print([daemon.join() for daemon in daemons]))
        """,
    )
    assert outcome(done) == (0, ["[None, None]"], "")


@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [
        ("raise LookupError('the end')", 1, "LookupError: the end"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_a_bad_end_cancels_pending_work_but_not_clean_up(tmp_path, ending, status, last_line):
    done = run_script(
        tmp_path,
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        af.submit(print, "never", serve())
        atexit.register(lambda: af.submit(print, af.submit(asyncio.sleep, 0.01, "handler")))
        {ending}
        """,
    )
    assert outcome(done)[:2] == (status, ["cleaned up", "handler"])
    assert done.stderr.count("Traceback") == 1 and done.stderr.splitlines()[-1] == last_line


def test_the_status_of_ctrl_c_survives_work_that_compiles_code_during_exit(tmp_path):
    done = run_script(
        tmp_path,
        """
        started = threading.Event()
        af.submit(lambda: (started.set(), until_exit(), eval("print('compiled')")))
        started.wait()
        raise KeyboardInterrupt
        """,
    )
    assert outcome(done)[:2] == (-signal.SIGINT, ["compiled"])


def test_ctrl_c_during_the_drain_cancels_the_rest_and_says_so():
    source = GATES + textwrap.dedent("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        af.submit(print, "never", serve())
        af.submit(lambda _: print("draining", flush=True), af.submit(until_exit))
        sys.exit(4)
        """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(source), **pipes) as process:
        try:
            assert process.stdout.readline() == "draining\n"
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=LIMIT)
        finally:
            process.kill()
    assert (process.returncode, stdout) == (4, "cleaned up\n")
    assert stderr.startswith("aioflow: interrupted") and stderr.count("\n") == 1


def test_stuck_work_is_named_after_the_timeout_and_nobody_waits_for_it(tmp_path):
    done = run_script(
        tmp_path,
        """
        def outlive():
            for wait in (stuck.result, tensor.numpy, lambda: (tensor * 2).numpy()):
                try:
                    wait()
                except (af.InstructionCancelled, af.ClosedError):
                    print("released")

        tensor = af.ones(3)
        stuck = stick(tensor)
        threading.Thread(target=outlive).start()
        raise LookupError
        """,
        env={"AIOFLOW_SHUTDOWN_TIMEOUT": "0.05"},
    )
    assert outcome(done)[:2] == (1, ["released"] * 3)
    script = tmp_path / "program.py"
    line = script.read_text().partition("af.submit(immovable")[0].count("\n") + 1
    assert done.stderr.endswith(
        "LookupError\naioflow: exiting with 1 instruction(s) stuck:\n"
        f"  'immovable' (running on stream 'bog'), issued at {script}:{line}\n"
    )


def test_a_normal_end_waits_past_the_timeout(tmp_path):
    done = run_script(
        tmp_path,
        "af.submit(print, af.submit(asyncio.sleep, 0.1, af.submit(until_exit)))",
        env={"AIOFLOW_SHUTDOWN_TIMEOUT": "0"},
    )
    assert outcome(done) == (0, ["None"], "")


def test_the_library_installs_no_signal_handlers():
    done = run_python(
        """
        af.submit(asyncio.sleep, 0, af.ones(100_000) + 1).result()
        handlers = {signal.getsignal(number) for number in signal.valid_signals()}
        print(handlers <= {None, signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler})
        print(signal.set_wakeup_fd(-1))
        """
    )
    assert outcome(done) == (0, ["True", "-1"], "")
