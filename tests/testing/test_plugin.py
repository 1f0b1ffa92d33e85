"""The pytest plugin, seen from generated suites that run in processes of their own."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

PRELUDE = """\
import asyncio, threading, time, unittest
import pytest, pytest_asyncio
import aioflow as af

def fail(message):
    raise ValueError(message)
"""
PERIOD = "AIOFLOW_TEST_RESET_SESSION_PERIOD"


@dataclasses.dataclass
class Run:
    status: int
    output: str
    passed: set[str]
    problems: dict[str, str]
    source: str

    def line_of(self, text):
        line = self.source[: self.source.index(text)].count("\n") + 1
        return f"test_generated.py:{line}"


@pytest.fixture
def run_suite(tmp_path):
    def run(source, *, ini="", env=None, prelude=PRELUDE):
        source = prelude + textwrap.dedent(source)
        (tmp_path / "test_generated.py").write_text(source)
        (tmp_path / "pytest.ini").write_text(
            "[pytest]\nfilterwarnings = error\nasyncio_default_fixture_loop_scope = function\n"
            + ini
        )
        inherited = {name: value for name, value in os.environ.items() if name != PERIOD}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--junitxml=report.xml"],
            cwd=tmp_path,
            env=inherited | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        report = tmp_path / "report.xml"
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        problems = {case.get("name"): each.text or "" for case in cases for each in case}
        passed = {case.get("name") for case in cases} - problems.keys()
        return Run(done.returncode, done.stdout, passed, problems, source)

    return run


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_every_loop_scope_works_and_wider_fixtures_survive_resets(run_suite, mode):
    scopes = ["function", "class", "module", "package", "session"]
    one_scope = """
        @pytest_asyncio.fixture(scope="{scope}", loop_scope="{scope}")
        async def service_{scope}():
            stop, stream, total = threading.Event(), af.Stream(), af.zeros(50_000)
            async def serve():
                while not stop.is_set():
                    await asyncio.sleep(0.001)
                return "served"
            serving = af.submit(serve)
            yield asyncio.get_running_loop(), stream, total
            stop.set()
            assert await serving == "served"

        @pytest.mark.asyncio(loop_scope="{scope}")
        class Test_{scope}:
            @pytest.mark.parametrize("turn", [1, 2])
            async def test_{scope}(self, aioflow_session, service_{scope}, turn):
                loop, stream, total = service_{scope}
                with stream:
                    total += 1
                assert loop is asyncio.get_running_loop()
                assert set(await total) == {{1 if "{scope}" == "function" else turn}}

            async def test_forgets_{scope}(self):
                af.submit(fail, "in {scope}")
        """
    unmarked = """
        async def test_unmarked(aioflow_session):
            assert await af.submit(abs, -1) == 1
        """
    source = "".join(one_scope.format(scope=scope) for scope in scopes)
    # A function's own fixture keeps its work pending past the call, which costs a wait.
    source = source.replace("serving = af.submit(serve)", "serving = af.submit(str, 'served')", 1)
    run = run_suite(
        source + (unmarked if mode == "auto" else ""),
        ini=f"asyncio_mode = {mode}\naioflow_reset_period = 1",
    )
    assert run.problems.keys() == {f"test_forgets_{scope}" for scope in scopes}, run.output
    assert len(run.passed) == 10 + (mode == "auto") and "outside" not in run.output
    for scope in scopes:
        assert f"ValueError: in {scope}" in run.problems[f"test_forgets_{scope}"]


def test_an_unawaited_failure_fails_the_test_that_issued_it_and_no_other(run_suite):
    run = run_suite(
        """
        def test_slow():
            af.submit(fail, af.submit(asyncio.sleep, 0.05, "slow"))

        def test_from_a_thread():
            thread = threading.Thread(target=lambda: af.submit(fail, "thread"))
            thread.start()
            thread.join()

        def test_nested():
            af.submit(lambda: af.submit(fail, "nested") and None)

        @pytest.fixture
        def untidy():
            yield
            af.submit(fail, "teardown")

        def test_own_fixture(untidy):
            pass

        def test_fails_anyway():
            af.submit(fail, "also")
            assert False, "its own reason"

        def test_sees_it():
            with pytest.raises(ValueError):
                af.submit(fail, "seen").result()

        def test_bystander():
            af.synchronize()
        """
    )
    assert run.passed == {"test_sees_it", "test_bystander"}, run.output
    blamed = {"slow": "slow", "from_a_thread": "thread", "nested": "nested"}
    for test, message in (blamed | {"own_fixture": "teardown"}).items():
        assert f"ValueError: {message}" in run.problems[f"test_{test}"]
    assert 'af.submit(fail, "thread")' in run.problems["test_from_a_thread"]
    assert "its own reason" in run.problems["test_fails_anyway"]
    assert "4 failed, 3 passed, 1 error" in run.output and "outside" not in run.output


def test_failures_of_imports_and_wider_fixtures_fail_the_run_but_no_test(run_suite):
    run = run_suite(
        """
        af.submit(fail, "import")

        @pytest.fixture(scope="module")
        def untidy():
            af.submit(fail, "set-up")
            yield
            af.submit(fail, "teardown")

        def test_first(untidy):
            af.synchronize()

        def test_last(untidy, aioflow_session):
            af.synchronize()
        """
    )
    assert (run.status, run.problems, len(run.passed)) == (1, {}, 2), run.output
    for message in ("import", "set-up", "teardown"):
        assert run.output.count(f"ValueError: {message}") == 1


def test_work_that_outlasts_its_test_blames_no_other_and_does_not_hang_the_run(run_suite):
    run = run_suite(
        """
        opened = threading.Event()

        def test_leaves_work():
            global late
            late = af.submit(fail, "late", reads=[af.submit(asyncio.to_thread, opened.wait)])
            af.submit(threading.Event().wait, stream=af.Stream(), name="endless")

        def test_bystander():
            opened.set()
            while not late.done():
                time.sleep(0.001)
        """,
        env={"AIOFLOW_SHUTDOWN_TIMEOUT": "0.05"},
    )
    assert (run.status, run.problems, len(run.passed)) == (1, {}, 2), run.output
    assert "ValueError: late" in run.output
    assert "cancelled: instruction 'endless' is unfinished" in run.output


def test_unittest_classes_are_covered(run_suite):
    run = run_suite(
        """
        @pytest.mark.usefixtures("aioflow_session", "aioflow_device")
        class TestPlain(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.shared = af.Stream()
                af.submit(int, stream=cls.shared)

            def setUp(self):
                self.own = af.Stream()

            def test_a_forgets(self):
                af.submit(fail, "plain")

            def test_b_passes(self):
                for stream in (self.shared, self.own):
                    self.assertEqual(af.submit(abs, -1, stream=stream).result(), 1)

        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_c_forgets(self):
                af.submit(fail, "async")

            async def test_d_passes(self):
                await af.drain()
        """
    )
    assert run.passed == {"test_b_passes", "test_d_passes"}, run.output
    assert "ValueError: plain" in run.problems["test_a_forgets"]
    assert "ValueError: async" in run.problems["test_c_forgets"]


def test_leaks_are_reported_with_their_lines_under_the_session_fixture_only(run_suite):
    run = run_suite(
        """
        kept = []

        class Model:
            def __init__(self):
                self.cycle, self.stream = self, af.Stream()
                af.submit(int, stream=self.stream).result()

        @pytest.fixture
        def model():
            return Model()

        def test_stream(aioflow_session):
            kept.append(af.Stream(name="kept"))
            af.submit(int, stream=kept[0]).result()

        def test_work(aioflow_session):
            af.configure(shutdown_timeout=0)
            kept.append(af.submit(asyncio.sleep, 3600))

        def test_aftermath(aioflow_session):
            with pytest.raises(af.InstructionCancelled):
                kept[1].result()
            af.submit(int, stream=kept[0]).result()

        def test_garbage_and_fixtures_are_no_leaks(aioflow_session, model):
            Model()

        def test_unwatched():
            kept.append(Model())
        """,
        env={"AIOFLOW_SHUTDOWN_TIMEOUT": "0.5"},
    )
    assert run.problems.keys() == {"test_stream", "test_work"}, run.output
    assert run.problems["test_stream"].endswith(run.line_of('name="kept"') + " is still open")
    assert run.problems["test_work"].endswith(run.line_of("3600"))


def test_the_fixtures_give_a_fresh_session_and_each_device_and_restore_options(run_suite):
    run = run_suite(
        """
        from aioflow import devices
        seen = []

        def test_busy():
            af.sum(af.ones(100_000)).item()

        def test_fresh(aioflow_session):
            assert aioflow_session is af.session() and aioflow_session.stats().threads == 0
            af.configure(high_water=7)

        def test_device(aioflow_device):
            seen.append(aioflow_device)
            assert af.ones(1).device == aioflow_device

        @pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)
        def test_chosen(aioflow_device):
            assert aioflow_device == "cpu"

        def test_afterwards():
            assert seen == devices.present()
            assert (af.session().options.high_water, af.session().options.device) == (9, "auto")
        """,
        env={"AIOFLOW_HIGH_WATER": "9", "AIOFLOW_DEVICE": "auto"},
    )
    assert run.status == 0 and "test_device[cpu]" in run.passed, run.output


@pytest.mark.parametrize(
    ("ini", "variable", "period"), [(None, "", 10), (3, "", 3), (3, "4", 4), (3, "0", 0)]
)
def test_the_reset_period(run_suite, ini, variable, period):
    run = run_suite(
        f"""
        @pytest.mark.parametrize("before", range(21))
        def test_resets(before):
            stats = af.session().stats()
            assert stats.resets == ({period} and before // {period or 1})
            assert (stats.threads == 0) == (before % {period or 99} == 0)
            af.submit(int).result()
        """,
        ini=f"aioflow_reset_period = {ini}" if ini else "",
        env={PERIOD: variable},
    )
    assert (run.status, len(run.passed)) == (0, 21), run.output


def test_a_bad_period_is_a_usage_error(run_suite):
    run = run_suite("", env={PERIOD: "-1"})
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert f"{PERIOD} must be a whole number of tests, not '-1'" in run.output


def test_it_is_inert_until_a_test_imports_aioflow(run_suite):
    run = run_suite(
        """
        import sys, threading
        import pytest

        @pytest.fixture(scope="module")
        def wide():
            yield

        @pytest.mark.parametrize("turn", range(12))
        def test_inert(wide, turn):
            assert "pytest_aioflow" in sys.modules and threading.active_count() == 1
            assert not {"aioflow", "numpy", "uvloop"} & sys.modules.keys()

        def test_imports_it():
            import aioflow
            aioflow.submit(int, "first use")
        """,
        prelude="",
    )
    assert len(run.passed) == 12 and "first use" in run.problems["test_imports_it"], run.output
