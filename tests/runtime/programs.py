"""Whole programs, for the tests of how a process ends."""

import os
import subprocess
import sys
import textwrap

from tests.support import LIMIT

# Functions for instructions that are sure to be pending when exit begins.
GATES = """
def until_exit(*passing):
    while not af.is_shutting_down():
        time.sleep(0.001)

def stick(*writes):
    reached = threading.Event()
    def immovable():
        reached.set()
        threading.Event().wait()
    stuck = af.submit(immovable, writes=writes, stream=af.Stream(name="bog"))
    reached.wait()
    return stuck

def serve():
    reached = threading.Event()
    async def server():
        try:
            reached.set()
            await asyncio.Event().wait()
        finally:
            await af.submit(print, "cleaned up", stream=af.Stream())
    serving = af.submit(server)
    reached.wait()
    return serving
"""


def run_script(folder, source, *, before_import="", env=None):
    """From a file, so that tracebacks can quote its lines."""
    script = folder / "program.py"
    script.write_text(
        "import asyncio, atexit, os, signal, sys, threading, time\n"
        + textwrap.dedent(before_import)
        + "\nimport aioflow as af\n"
        + GATES
        + textwrap.dedent(source)
    )
    return run_file(script, env)


def run_file(script, env=None):
    command = [sys.executable, "-W", "error", script]
    return subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=LIMIT
    )


def outcome(done):
    return done.returncode, done.stdout.splitlines(), done.stderr
