"""When to kill ranks that have been told to stop. It does no I/O and reads no clock."""

import signal

from aioflow.jobs.outcome import after_grace, after_timeout

__all__ = ["TEARDOWN_TIMEOUT", "KillDeadline"]

# In seconds.
TEARDOWN_TIMEOUT = 3.0  # for the interpreter to end, once the job's code has
_REPORT_MARGIN = 2.5  # added to a rank's own limit, for it to say where it is stuck


class KillDeadline:
    """Ranks get the shutdown timeout, up to `at_most` seconds, or `grace` while one has a claim."""

    def __init__(
        self, number: int, sent_at: float, shutdown_timeout: float, grace: float, at_most: float
    ) -> None:
        self._number, self._sent_at, self._grace = number, sent_at, grace
        timeout = min(shutdown_timeout + _REPORT_MARGIN, at_most)
        source = f"AIOFLOW_SHUTDOWN_TIMEOUT and {_REPORT_MARGIN:g}s"
        self._overdue = after_timeout(timeout, source if timeout < at_most else "as a rank failed")
        self._due = sent_at + timeout

    def passed(self, now: float, *, saving: bool, given_grace: bool = False) -> str | None:
        """If it has, the words that end "rank 0 had to be killed".

        `saving`: a rank with a SIGTERM handler is still at work. `given_grace`: any rank is, and
        the user has given `grace`.
        """
        in_handler = saving and self._number == signal.SIGTERM
        if in_handler or given_grace:
            self._due = max(self._due, now + TEARDOWN_TIMEOUT)
            if now >= self._sent_at + self._grace + (0 if in_handler else _REPORT_MARGIN):
                return f" {after_grace(self._grace)}"
        elif now >= self._due:
            return f" {self._overdue}"
        return None
