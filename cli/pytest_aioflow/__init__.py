"""aioflow's pytest plugin.

pytest loads it in every suite, so it lives outside the `aioflow` package and imports that only once
the suite has. The bookkeeping is in `aioflow.testing.accounts`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from aioflow import Session
    from aioflow.testing.accounts import Account, Position

_PERIOD_VARIABLE = "AIOFLOW_TEST_RESET_SESSION_PERIOD"
# A test's work may be waiting for a fixture's teardown, so the first wait is the shorter.
_PATIENCE_AFTER_CALL = 2.0


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "aioflow_reset_period",
        f"reset the aioflow session every N tests; 0 for never ({_PERIOD_VARIABLE} overrides it)",
        default="10",
    )


def pytest_configure(config: pytest.Config) -> None:
    source, text = _PERIOD_VARIABLE, os.environ.get(_PERIOD_VARIABLE, "").strip()
    if not text:
        source, text = "aioflow_reset_period", str(config.getini("aioflow_reset_period")).strip()
    if not text.isdecimal():
        raise pytest.UsageError(f"{source} must be a whole number of tests, not {text!r}")
    config.pluginmanager.register(_Watcher(int(text), _position()), "aioflow-watcher")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    chosen_by_test = any("aioflow_device" in str(mark.args[:1]) for mark in marks)
    if "aioflow_device" in metafunc.fixturenames and not chosen_by_test:
        from aioflow import devices

        metafunc.parametrize("aioflow_device", list(map(str, devices.present())), indirect=True)


@pytest.fixture
def aioflow_session(request: pytest.FixtureRequest) -> Iterator[Session]:
    """The session, freshly reset. Options are restored afterwards, and leaks fail the test."""
    import aioflow
    from aioflow.testing import accounts

    session = aioflow.session()
    accounts.reset_around_pending_work()
    request.node.stash[_WATCH_FOR_LEAKS] = True
    with accounts.options_restored():
        yield session


@pytest.fixture
def aioflow_device(request: pytest.FixtureRequest) -> Iterator[str]:
    """Each device present, by name. It is also the default device during the test."""
    import aioflow
    from aioflow.testing import accounts

    name: str = getattr(request, "param", "cpu")  # unittest classes cannot be parametrized
    with accounts.options_restored():
        aioflow.configure(device=name)
        yield name


_WATCH_FOR_LEAKS = pytest.StashKey[bool]()


def _position() -> Position | None:
    if "aioflow" not in sys.modules:
        return None
    from aioflow.testing.accounts import Account

    return Account.position()


class _Watcher:
    """Holds each test to account for the work that it issued."""

    def __init__(self, reset_period: int, run_start: Position | None) -> None:
        self._reset_period = reset_period
        self._tests = 0
        self._account: Account | None = None
        self._failed = False
        self._late_report = ""
        self._teardowns: dict[pytest.FixtureDef[Any], Position | None] = {}  # where each began
        self._run_start = run_start

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._account, self._failed = None, False
        if "aioflow" in sys.modules:
            from aioflow.testing.accounts import Account

            self._account = Account.starting_now()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        start = _position()
        try:
            return (yield)
        finally:
            if account := self._current_account():
                account.exclude_since(start)
            # The last finalizer to be added runs first.
            fixturedef.addfinalizer(lambda: self._teardowns.update({fixturedef: _position()}))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef in self._teardowns:
            start = self._teardowns.pop(fixturedef)
            if account := self._current_account():
                account.exclude_since(start)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if account := self._current_account():
            account.wait(_PATIENCE_AFTER_CALL)
            if report := account.take_failures():
                item.add_report_section("call", "aioflow", report)  # in case unittest's error wins
                pytest.fail(report, pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed = self._failed or not report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            report = self._close_account(item)
            if report:
                item.add_report_section("teardown", "aioflow", report)
        if report and not self._failed:
            pytest.fail(report, pytrace=False)

    @pytest.hookimpl(trylast=True)  # after the fixtures of an interrupted run are torn down
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Account for the work of fixtures and imports, and work that outlasted its test."""
        if "aioflow" not in sys.modules:
            return
        from aioflow.testing.accounts import Account

        whole_run = Account(self._run_start)
        whole_run.resume()
        whole_run.wait()
        unfinished = [f"cancelled: {line}" for line in whole_run.cancel_unfinished()]
        failures = whole_run.take_failures()
        self._late_report = "\n".join(filter(None, [failures, *unfinished]))
        if failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._late_report:
            terminalreporter.section("aioflow: work outside any one test", red=True)
            terminalreporter.write_line(self._late_report)

    def _current_account(self) -> Account | None:
        if self._account is None and "aioflow" in sys.modules:  # this test imported it
            from aioflow.testing.accounts import Account

            self._account = Account()
        return self._account

    def _close_account(self, item: pytest.Item) -> str:
        self._tests += 1
        account = self._current_account()
        if account is None:
            return ""
        from aioflow.testing import accounts

        account.wait()
        reports = [account.take_failures()]
        watched = item.stash.get(_WATCH_FOR_LEAKS, False)
        if watched:
            # pytest itself keeps the values of fixtures alive until the test has been reported.
            values = getattr(item, "funcargs", None) or {}
            reports.append(account.end_leaks(lambda: values.update(dict.fromkeys(values))))
        if watched or (self._reset_period and self._tests % self._reset_period == 0):
            accounts.reset_around_pending_work()
        return "\n".join(filter(None, reports))
