"""When to kill ranks that have been told to stop. It does no I/O and reads no clock."""

import signal

__all__ = ["TEARDOWN_TIMEOUT", "KillDeadline"]

TEARDOWN_TIMEOUT = 3.0  # seconds for the interpreter to end, once the job's code has


class KillDeadline:
    """Ranks get `timeout` seconds, or `grace` while one of them saves in answer to SIGTERM."""

    def __init__(self, number: int, sent_at: float, timeout: float, grace: float) -> None:
        self._number, self._sent_at, self._timeout, self._grace = number, sent_at, timeout, grace
        self._due = sent_at + timeout

    def passed(self, now: float, *, saving: bool) -> str | None:
        """If it has, the words that end "rank 0 had to be killed"."""
        grace = self._grace
        if saving and self._number == signal.SIGTERM:
            self._due = max(self._due, now + TEARDOWN_TIMEOUT)
            if now >= self._sent_at + grace:
                return f" after the grace period of {grace:g}s; `grace` or --grace sets it"
        elif now >= self._due:
            hint = f"only a SIGTERM handler of the job's own gets `grace` ({grace:g}s)"
            return f" after {self._timeout:g}s; {hint}"
        return None
