"""Tells which rank's failure caused the others. It does no I/O and reads no clock."""

import dataclasses
import re
import signal

from aioflow.jobs.failure import Failure
from aioflow.jobs.outcome import EXIT_FAILED, Outcome
from aioflow.jobs.ranks.output import tagged

__all__ = ["RankOutcomes", "name_ranks"]

# How torch reports that another rank has gone. It may do so before that rank's end is known.
# The last is our back end's error, which DDP passes on only as text.
_LOST_PEER = re.compile(
    r"gloo/transport/|remote process exited|Connection was likely closed"
    r"|CollectiveError: .* rank \d+ (was killed|is exiting)"
)


class RankOutcomes:
    def __init__(self, *, of_script: bool = False) -> None:
        """A script, unlike a function, may succeed by `os._exit(0)` or in a program it execs."""
        self._of_script = of_script
        self.left_early = False  # a rank has done so, unknown to the others
        self.by_rank: dict[int, Outcome] = {}  # failures are in the order of their arrival
        self.stopping = False  # the supervisor has told the ranks to stop
        self._stopped: set[int] = set()  # those that ended because of that
        self._one_succeeded = False  # before that

    def reported(self, rank: int, outcome: Outcome) -> None:
        if outcome.error is not None:
            error = dataclasses.replace(outcome.error, rank=rank)
            outcome = dataclasses.replace(outcome, error=error)
        if self.stopping and outcome.status == "interrupted":
            self._stopped.add(rank)
        self._one_succeeded |= outcome.status == "ok" and not self.stopping
        self.by_rank.pop(rank, None)
        self.by_rank[rank] = outcome

    def ended(self, rank: int, code: int) -> None:
        """The rank's process has ended with `code`, which is negative for a signal."""
        known = self.by_rank.get(rank)
        if self.stopping or (known is not None and (known.error is not None or code == 0)):
            return
        if self._of_script and code == 0:
            self.left_early = True
            self.reported(rank, Outcome(status="ok", exit_code=0, peak_host_memory=0))
            return
        when = "before its job had ended" if known is None else "after its job had returned"
        if code < 0:
            name = _signal_name(-code)
            hint = "; did it run out of memory?" if code == -signal.SIGKILL else ""
            failure = Failure(name, f"the process was killed by {name} {when}{hint}")
        else:
            failure = Failure("Exit", f"the process exited with status {code} {when}")
        exit_code = 128 - code if code < 0 else EXIT_FAILED
        self.reported(
            rank, Outcome(status="failed", exit_code=exit_code, error=failure, peak_host_memory=0)
        )

    def failures(self) -> dict[int, Failure]:
        """By rank, oldest first, without the ranks that the supervisor has stopped."""
        errors = {rank: each.error for rank, each in self.by_rank.items() if each.error}
        return {rank: error for rank, error in errors.items() if rank not in self._stopped}

    def cause(self, *, final: bool) -> Outcome | None:
        """The first failure, or that of the rank which it blames.

        Unless `final`, None while a rank that is blamed may yet report a failure of its own.
        """
        failures = self.failures()
        if not failures:
            return None
        own = [rank for rank, error in failures.items() if not _LOST_PEER.search(error.message)]
        if not own and not final:
            return None
        first = next(iter(own or failures))
        suspects, undecided = [first], False
        for rank in suspects:
            if rank not in failures:
                undecided |= rank not in self.by_rank
            elif not failures[rank].blames:
                return self.by_rank[rank]
            else:
                suspects += [each for each in failures[rank].blames if each not in suspects]
        return None if undecided and not final else self.by_rank[first]

    def is_deliberate(self, failure: Failure) -> bool:
        """Whether it is a rank's choice to exit, or what such an exit did to another rank."""
        lost_a_peer = bool(failure.blames or _LOST_PEER.search(failure.message))
        return failure.type in ("SystemExit", "Exit") or (lost_a_peer and self._one_succeeded)

    def other_failures(self, cause: Outcome) -> str:
        """The other ranks' errors, equal ones grouped. One that `cause` led to gets one line."""
        shown = cause.error or Failure("", "")
        alike: dict[tuple[str, str], list[int]] = {}
        for rank, outcome in self.by_rank.items():
            error = outcome.error
            if error is None or rank == shown.rank:
                continue
            if rank in self._stopped:
                why = error.message.partition("; ")[2]  # its watchdog's, if that gave up
                if not (why or error.traceback):
                    continue
                words = f"had to be ended: {why}" if why else "while stopping:"
                report = words, error.traceback or ""
            elif (error.message, error.traceback) == (shown.message, shown.traceback):
                if outcome.status == "invalid":
                    continue
                report = "failed in the same way", ""
            elif error.traceback and not (error.blames or _LOST_PEER.search(error.message)):
                report = "also failed:", error.traceback
            else:
                report = f"then failed: {error.headline()}", ""
            alike.setdefault(report, []).append(rank)
        return "".join(
            f"{name_ranks(sorted(ranks))} {words}\n{tagged(traceback, min(ranks))}"
            for (words, traceback), ranks in alike.items()
        )


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
