"""Builds CUDA C into a library for the host. Builds are kept on disk, by a hash of the source."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_COMPILE = ["c++", "-c", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w"]
_FOR_KERNELS = [
    *("-O1", "-nostdinc", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-threadsafe-statics", "-fsanitize=thread,bounds,integer-divide-by-zero"),
    "-fsanitize=signed-integer-overflow",  # NVRTC optimises as if there were none
    *("-include", str(_HERE / "cuda.h"), "-xc++", "-"),
]
_LINK = ["cc", "-shared", "-Wl,-z,defs"]
_PTX = re.compile(r'asm\("([\w.]+) %0, %1;" *: *"=\w"\((\w+)\) *: *"\w"\((\w+)\)\)')


class CompileException(Exception):
    pass


@functools.cache
def load(source, name):
    source = _PTX.sub(lambda ptx: f"{ptx[2]} = host::{ptx[1].replace('.', '_')}({ptx[3]})", source)
    source += f"\nHOST_ENTRY({name})\n"

    def build(library):
        compiled = library.with_name("kernel.o")
        _run([*_COMPILE, *_FOR_KERNELS, "-o", compiled], source)
        _run([*_LINK, compiled, _built("grid.o", _build_grid), "-lm", "-o", library])

    return ctypes.CDLL(str(_built(f"{_digest(source)}.so", build)))


def _build_grid(target):
    _run([*_COMPILE, "-O2", "-U_FORTIFY_SOURCE", _HERE / "grid.cpp", "-o", target])


def _built(name, build):
    """Other processes may be building the same file."""
    path = _cache() / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=_cache()) as scratch:
            build(Path(scratch, name))
            Path(scratch, name).replace(path)
    return path


@functools.cache
def _cache():
    tools = "".join(path.read_text() for path in sorted(_HERE.glob("*.*")))
    folder = _HERE / "__pycache__" / f"kernels-{_digest(tools + os.uname().machine)}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _run(command, source=""):
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileException(done.stderr)
