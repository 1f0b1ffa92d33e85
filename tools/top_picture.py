"""Draw docs/top.svg: what `aioflow top` shows of a real job. `python tools/top_picture.py`"""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from aioflow.monitor.client.history import LENGTH, History
from aioflow.monitor.client.sampler import Sampler
from aioflow_cli.views.monitor import top

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "top.svg"
WIDTH, HEIGHT = 92, 30
INTERVAL = 0.5

CONFIG = "name: train\nentry: train.py:main\n"
# Its checkpoint is slow, and the updates that follow must wait until the weights have been read.
JOB = """\
import time

import numpy as np

import aioflow as af


def save_checkpoint(weights):
    time.sleep(60)


def main():
    rng = np.random.default_rng(0)
    data = af.asarray(rng.standard_normal((4096, 1024), np.float32))
    weights = af.asarray(rng.standard_normal((1024, 512), np.float32))
    disk, outputs = af.Stream(name="disk"), []
    print("started", flush=True)
    start = time.monotonic()
    while time.monotonic() < start + 6:
        hidden = af.tanh(data @ weights)
        weights -= data.T @ hidden * 1e-6
        outputs.append(hidden[:256] * 1)
        af.synchronize()
    af.submit(save_checkpoint, weights, stream=disk)
    weights *= 0.99
    while True:
        outputs.append(af.sum(data @ weights))
        af.max(data @ data[:512].T).item()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # lines are shown relative to the working folder
        os.environ["AIOFLOW_RUNTIME_DIR"] = os.path.join(folder, "sockets")
        Path("train.yaml").write_text(CONFIG)
        Path("train.py").write_text(JOB)
        command = [sys.executable, "-m", "aioflow_cli", "run", "train.yaml"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
            try:
                job.stdout.readline()
                console = _watch(job.pid)
            finally:
                job.kill()
    if "/" in (text := console.export_text(clear=False)).replace("done/s", ""):
        sys.exit(f"the picture shows a path:\n{text}")
    svg = console.export_svg(title="aioflow top", unique_id="top")
    PICTURE.write_text(re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL))  # no web fonts


def _watch(pid: int) -> Console:
    sampler, history = Sampler(top.TOPICS, pid, limit=top.LIMIT), History()
    for _ in range(LENGTH):
        time.sleep(INTERVAL)
        history.add(report := sampler.report())
    console = Console(file=io.StringIO(), record=True, width=WIDTH, color_system="standard")
    console.print(top.render(report, history, HEIGHT))
    return console


if __name__ == "__main__":
    main()
