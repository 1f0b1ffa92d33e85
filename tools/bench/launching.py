"""How soon a launcher has a script running on two ranks."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from harness import Figure, against

_ROUNDS = 7
_LAUNCHERS = {
    "aioflow": ["aioflow_cli", "run", "--ranks", "2"],
    "torchrun": ["torch.distributed.run", "--nproc-per-node", "2"],
}
_SCRIPT = """import os, time; now = time.monotonic()
os.write(1, f"started {os.environ['RANK']} {now}\\n".encode())
"""


def first_line() -> Iterator[Figure]:
    """From the command's start until the later rank reaches the script's first line."""
    samples: dict[str, list[float]] = {name: [] for name in _LAUNCHERS}
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(_SCRIPT)
        script.flush()
        for _ in range(1 + _ROUNDS):
            for name, launcher in _LAUNCHERS.items():
                command, start = [sys.executable, "-m", *launcher, script.name], time.monotonic()
                output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                reached = dict(re.findall(r"started (\d) (\S+)", output))
                assert reached.keys() == {"0", "1"}
                samples[name].append(max(map(float, reached.values())) - start)
    seconds = {name: statistics.median(taken[1:]) for name, taken in samples.items()}
    yield against("start to a script's first line, two ranks", seconds, 0.7, unit="ms")


BENCHMARKS = [first_line]
