"""Live processes to look at, and ways of looking."""

import json
import os
import socket
import subprocess
import time

from aioflow.monitor.client.sampler import Sampler
from tests.support import LIMIT, python_command

# `pause()` tells the test that the job has come this far, and waits to be told to go on.
PRELUDE = """\
def pause(*words): print("paused", *words, flush=True); sys.stdin.readline()
held, release = threading.Semaphore(0), threading.Event()
def hold(*_): held.release(); release.wait()
"""
IDLE = "print('paused', af.submit(int, '7').result(), flush=True); sys.stdin.readline()"


class Job:
    """A script that uses aioflow without `aioflow run`."""

    def __init__(self, script, source, env):
        *python, _, program = python_command(source)
        imports, _, body = program.partition("\n")
        script.write_text(f"{imports}\n{PRELUDE}{body}")
        self.script = script
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen([*python, script], env=os.environ | env, text=True, **pipes)
        self.pid = self.process.pid

    def paused(self):
        """Returns what it passed to `pause`."""
        words = self.process.stdout.readline().split()
        assert words[:1] == ["paused"], (words, self.process.communicate(timeout=LIMIT))
        return words[1:]

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self):
        out, err = self.process.communicate(timeout=LIMIT)
        assert (self.process.returncode, err) == (0, "")
        return out

    def line(self, text):
        """`file:line` of the one line of the script that holds `text`."""
        lines = self.script.read_text().splitlines()
        (number,) = [number for number, line in enumerate(lines, 1) if text in line]
        return f"{self.script}:{number}"

    def look(self, topic, **options):
        return look(topic, self.pid, **options)[0]

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(LIMIT)
        connection.connect(f"{os.environ['AIOFLOW_RUNTIME_DIR']}/{self.pid}.sock")
        return connection

    def send(self, data):
        with self.connect() as connection, connection.makefile("rb") as replies:
            connection.sendall(data)
            return json.loads(replies.readline())


def look(topic, pid=None, *, stacks=False, limit=100):
    return Sampler([topic], pid, stacks=stacks, limit=limit).report()["sessions"]


def eventually(condition):
    """For states of another process that it has no way to announce."""
    deadline = time.monotonic() + LIMIT
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return outcome


def by_name(listed):
    return {each["name"]: each for each in listed}
