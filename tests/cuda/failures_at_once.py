"""A pytest plugin that prints each failure as it comes, so that a run cut short still shows it."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_sessionfinish(session):
    session.config.option.tbstyle = "no"  # or the summary would repeat them
