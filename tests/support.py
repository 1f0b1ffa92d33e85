"""Gates and child processes for the tests."""

import os
import subprocess
import sys
import textwrap
import threading

import aioflow as af

LIMIT = 30  # seconds after which a wait counts as a hang
REAL_GPU = os.environ.get("AIOFLOW_TEST_REAL_GPU") == "1"  # otherwise `cupy` is the simulator
SIMULATOR_PATH = os.path.join(os.path.dirname(__file__), "fakes", "gpu")


class Gate:
    """Call it inside an instruction to hold that instruction until `open`."""

    def __init__(self):
        self._opened = threading.Event()
        self._reached = threading.Event()

    def __call__(self, *passing):
        self._reached.set()
        assert self._opened.wait(LIMIT), "the gate was never opened"
        return passing[0] if passing else None

    def wait_until_reached(self):
        assert self._reached.wait(LIMIT), "nothing reached the gate"
        return self

    def open(self):
        self._opened.set()

    def hold(self, *things, **options):
        """Keep `things` pending, by a writer on a stream of its own."""
        device = getattr(things[0], "device", "cpu") if things else "cpu"
        options.setdefault("stream", af.Stream(device, name="gate"))
        instruction = af.submit(self, writes=things, **options)
        self.wait_until_reached()
        return instruction


def boom(*_):
    raise ValueError("boom")


def run_python(source, *args, env=None, timeout=60):
    """Run `source`, with the usual names imported, in a new interpreter."""
    return subprocess.run(
        python_command(source, *args),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def python_command(source, *args):
    prelude = "import asyncio, atexit, os, signal, sys, threading, time; import aioflow as af\n"
    return [sys.executable, "-W", "error", "-c", prelude + textwrap.dedent(source), *map(str, args)]
