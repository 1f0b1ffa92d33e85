#!/usr/bin/env python3
"""End real processes in every way, at random moments under load: `python tools/stress`.

A run is bad if it hangs, crashes, ends with the wrong status, loses work or prints anything
unplanned. A seed fixes the program and its ending, but not how its threads interleave.
"""

import argparse
import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plan import SIGNALS, STATUSES, Plan

FOLDER = Path(__file__).parent

_FRAMES = r"Traceback \(most recent call last\):\n(?:  .*\n\n?)+"  # a line of marks may be empty
_CHAINED = rf"(?:{_FRAMES}[\w.]+.*\n\nDuring handling of the above exception.*\n\n)*"
_PLANNED = _FRAMES + r"LookupError: the planned end\n"
STDERR = {
    "exception": _PLANNED,
    "stuck": _PLANNED + r"aioflow: exiting with \d+ instruction\(s\) stuck:\n"
    r"(?:  .*\n)*  'immovable' \(running .*program\.py:\d+\n(?:  .*\n)*",
    "sigint": _CHAINED + _FRAMES + r"KeyboardInterrupt\n",
    "sigint-at-exit": r"aioflow: interrupted while finishing pending work at exit.*\n",
}


def run(python: str, plan: Plan, limit: float) -> str | None:
    """What went wrong, if anything did."""
    process = subprocess.Popen(
        [python, "-X", "faulthandler", FOLDER / "program.py", str(plan.seed)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        if plan.ending in SIGNALS and select.select([process.stdout], [], [], limit)[0]:
            time.sleep(plan.seconds)
            process.send_signal(SIGNALS[plan.ending])
        stdout, stderr = process.communicate(timeout=limit)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGABRT)  # faulthandler then prints every thread's stack
        return f"hung\n{process.communicate()[1]}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != STATUSES[plan.ending]:
        return f"status {process.returncode}, not {STATUSES[plan.ending]}\n{stderr}"
    if not re.fullmatch(STDERR.get(plan.ending, ""), stderr):
        return f"unplanned stderr\n{stderr}"
    if stdout != ("ready\n" if plan.ending == "sigterm" else "ready\naudited\n"):
        return f"unplanned stdout\n{stdout}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=48, help="in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the rest count up")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default: %(default)s)")
    parser.add_argument(
        "--python", nargs="+", default=[sys.executable], help="interpreters, which take turns"
    )
    parser.add_argument("--ending", choices=STATUSES, help="take only the seeds that end this way")
    parser.add_argument("--limit", type=float, default=60, help="seconds that count as a hang")
    arguments = parser.parse_args()
    if arguments.runs < 1 or arguments.jobs < 1:
        parser.error("--runs and --jobs must be at least 1")
    # A shell ignores SIGINT for a background job, and the programs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    seeds = range(arguments.seed, arguments.seed + arguments.runs * len(STATUSES))
    plans = [plan for plan in map(Plan.of, seeds) if arguments.ending in (None, plan.ending)]
    done: Counter[str] = Counter()
    bad: Counter[str] = Counter()

    def attempt(index: int) -> tuple[str, str | None]:
        # Each interpreter takes a whole round of endings.
        turn = index if arguments.ending else index // len(STATUSES)
        python = arguments.python[turn % len(arguments.python)]
        return python, run(python, plans[index], arguments.limit)

    with tempfile.TemporaryDirectory() as sockets, ThreadPoolExecutor(arguments.jobs) as pool:
        os.environ["AIOFLOW_RUNTIME_DIR"] = sockets  # killed runs leave theirs behind
        for index, (python, problem) in enumerate(pool.map(attempt, range(arguments.runs))):
            done[python] += 1
            if problem is not None:
                bad[python] += 1
                seed, ending = plans[index].seed, plans[index].ending
                replay = shlex.join([python, str(FOLDER), "--runs", "1", "--seed", str(seed)])
                print(f"BAD {ending}: {problem}\nreplay: {replay}\n", flush=True)
    for python, count in done.items():
        print(f"{python}: {count} runs, {bad[python]} bad")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
