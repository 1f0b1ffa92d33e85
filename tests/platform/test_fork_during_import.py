"""A child that is forked during another thread's import can import that module too."""

import subprocess
import sys

import pytest

SLOW = """
import os, __main__
if os.getpid() == __main__.parent:
    __main__.begun.set()
    __main__.may_end.wait()
imported_by = os.getpid()
"""
PROGRAM = """
import os, signal, sys, threading, time, types
import aioflow as af
from aioflow._platform import imports

parent, begun, may_end = os.getpid(), threading.Event(), threading.Event()
af.submit(int).result()
threading.Thread(target=__import__, args=["slow"]).start()
begun.wait()
if sys.argv[1] == "parent":  # the import ends only once the fork waits for it
    imports.time = types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: may_end.set())
    imports._TIMEOUT = 60
else:
    imports._TIMEOUT = 0
if not os.fork():
    signal.alarm(30)
    import slow
    print("parent" if slow.imported_by == parent else "child", flush=True)
    os._exit(0)
os.wait()
may_end.set()
"""


@pytest.mark.parametrize("importer", ["parent", "child"])
def test_a_fork_waits_for_an_import_or_else_the_child_repeats_it(tmp_path, importer):
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", importer]
    assert subprocess.check_output(command, text=True) == f"{importer}\n"
