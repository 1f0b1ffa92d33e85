"""What we ask of CuPy must exist in the real one. It is installed here, though it has no GPU."""

import ast
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import aioflow
from aioflow.tensor import UFUNCS
from tests.cuda import kernels
from tests.support import run_python

SOURCES = [path.read_text() for path in Path(aioflow.__file__).parent.rglob("*.py")]

# What the variables of these names hold, for the methods that are called on them.
RECEIVERS = {
    "stream": "cupy.cuda.Stream",
    "event": "cupy.cuda.Event",
    "graph": "cupy.cuda.Graph",
    "data": "cupy.cuda.MemoryPointer",
    "pool": "cupy.cuda.MemoryPool",
    "array": "cupy.ndarray",
    "get_default_memory_pool": "cupy.cuda.MemoryPool",
    "get_default_pinned_memory_pool": "cupy.cuda.PinnedMemoryPool",
    "Device": "cupy.cuda.Device",
    "nvtx": "cupy.cuda.nvtx",
    "cupy": "cupy",
    "nccl": "cupy.cuda.nccl",
    "handle": "cupy.cuda.nccl.NcclCommunicator",
}
NCCL_CONSTANTS = """SUM AVG MIN MAX PROD INT8 UINT8 INT32 UINT32 INT64 UINT64
    FLOAT16 BFLOAT16 FLOAT32 FLOAT64"""
# Calls that reach CuPy in ways that `uses` cannot see: name, positional count, keywords.
TABLE_CALLS = [
    *[[f"cupy.fft.{name}fftn", 1, ["s", "axes", "norm"]] for name in ("", "i", "r", "ir")],
    *[[f"cupy.ndarray.{name}", 0, ["axis", "dtype"]] for name in ("cumsum", "cumprod")],
    *[[f"cupy.ndarray.{name}", 2, []] for name in ("swapaxes", "take")],
    ["cupy.ndarray.diagonal", 3, []],
    ["cupy.ndarray.squeeze", 1, []],
    ["cupy.isclose", 2, ["rtol", "atol", "equal_nan"]],
    ["cupy.add.at", 3, []],
    *[
        [f"cupy.cuda.nccl.NcclCommunicator.{name}", 6, []]
        for name in ("allReduce", "reduceScatter")
    ],
    *[[f"cupy.cuda.nccl.NCCL_{name}", 0, []] for name in NCCL_CONSTANTS.split()],
    ["cupy.broadcast_to", 2, []],
    ["cupy.arange", 3, ["dtype"]],
    ["cupy.eye", 3, ["dtype"]],
    ["cupy.linspace", 4, ["dtype"]],
    ["cupy.ndarray.__dlpack__", 0, ["stream", "max_version"]],
    *[[f"cupy.ndarray.{name}", 0, ["axis", "keepdims", "dtype"]] for name in ("sum", "prod")],
    *[[f"cupy.ndarray.{name}", 0, ["axis", "keepdims", "ddof"]] for name in ("var", "std")],
    *[
        [f"cupy.ndarray.{name}", 0, ["axis", "keepdims"]]
        for name in ("mean", "max", "min", "argmax", "argmin", "all", "any")
    ],
]

SABOTAGE = """
import os, pytest

def pytest_runtest_call():
    raise AssertionError("wrong on purpose")

@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish():
    os._exit(9)  # before pytest's own summary
"""

CHECKER = r"""
import ctypes, inspect, json, pkgutil, re, cupy, cupy.cuda.nvtx
ctypes.CDLL(sys.argv[2])
sys.setdlopenflags(os.RTLD_LAZY)
import cupy.cuda.nccl
assert not hasattr(cupy, "simulator")

def parameters(thing):
    '''Compiled functions give their signature only as the first line of their docstring.'''
    try:
        return list(inspect.signature(thing).parameters.values())
    except (TypeError, ValueError):
        listed = re.match(r"[\w.]+\((.*?)\)( ->.*)?$", (thing.__doc__ or "").split("\n")[0])
        assert listed, "its signature is unknown"
        return [re.split("[=:]", part)[0].split()[-1] for part in listed[1].split(",") if part]

for name, positional, keywords in json.loads(sys.argv[1]):
    owner, attribute = name.rsplit(".", 1)
    if f"~{owner.split('.')[-1]}.{attribute} (" in (pkgutil.resolve_name(owner).__doc__ or ""):
        continue  # set on instances, which take a GPU to make; the class documents it
    try:
        thing = pkgutil.resolve_name(name)
        if isinstance(thing, cupy.ufunc):
            try:  # it reads its keywords before it looks for a device
                options = {word: {"casting": "unsafe"}.get(word) for word in keywords}
                thing(*[1] * thing.nin, **options)
            except RuntimeError:
                pass
        elif positional or keywords:
            names = [getattr(each, "name", each) for each in parameters(thing)]
            assert set(keywords) <= set(names), f"takes {names}"
            most = len(set(names) - {"self"})
            assert positional <= most or "args" in names, f"takes {names}"
    except Exception as error:
        print(name, keywords, repr(error))
"""


def real_name(node, receivers):
    """The dotted name in CuPy of an attribute, if it is one of CuPy's."""
    inner = node.value.func if isinstance(node.value, ast.Call) else node.value
    own = getattr(inner, "id", None) or getattr(inner, "attr", "")
    if receiver := receivers.get(own.lstrip("_")):
        return f"{receiver}.{node.attr}"
    if isinstance(node.value, ast.Attribute) and (outer := real_name(node.value, receivers)):
        return f"{outer}.{node.attr}" if outer.islower() and ".ndarray." not in outer else None
    return None


def uses():
    for source in SOURCES:
        if "cupy" not in source and "xp." not in source:
            continue
        receivers = {"xp": "cupy"} | (RECEIVERS if "cupy" in source else {})
        nodes = list(ast.walk(ast.parse(source)))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and (name := real_name(node, receivers)):
                call = calls.get(node)
                keywords = [each.arg for each in call.keywords if each.arg] if call else []
                yield [name, len(call.args) if call else 0, keywords]


def missing_from_real_cupy(calls):
    """An empty library stands in for NCCL's 300 MB, which is enough to import CuPy's binding."""
    with tempfile.TemporaryDirectory() as folder:
        empty = f"{folder}/libnccl.so.2"
        options = ["-shared", "-Wl,-soname,libnccl.so.2", "-o", empty, "-xc", "/dev/null"]
        subprocess.run(["cc", *options], check=True)
        done = run_python(CHECKER, json.dumps(calls), empty)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_every_name_and_argument_exists_in_real_cupy():
    found = list(uses())
    assert ["cupy.cuda.Event", 0, ["block", "disable_timing"]] in found
    assert ["cupy.cuda.MemoryPointer.copy_to_host_async", 2, []] in found
    assert ["cupy.cuda.nccl.NcclCommunicator.broadcast", 6, []] in found
    assert ["cupy.linalg.svd", 1, ["compute_uv"]] in found
    names = [ufunc.__name__ for ufunc in UFUNCS.values()] + ["rint"]
    ufuncs = [[f"cupy.{name}", 0, ["out", "casting"]] for name in names]
    missing = missing_from_real_cupy(found + TABLE_CALLS + ufuncs)
    assert not missing, "\n".join(missing)


def test_the_check_notices_what_is_wrong():
    wrong = [
        ["cupy.cuda.Stream.wait_for", 1, []],
        ["cupy.cuda.Event", 0, ["blocking"]],
        ["cupy.cuda.runtime.eventQuery", 2, []],
        ["cupy.add", 0, ["outs"]],
    ]
    assert len(missing_from_real_cupy(wrong)) == len(wrong)


def test_our_cuda_c_compiles():
    done = run_python(
        """
        from cupy.cuda import nvrtc
        for source in sys.argv[1:]:
            program = nvrtc.createProgram(source, "kernel.cu", [], [])
            try:
                nvrtc.compileProgram(program, ["-arch=sm_80"])
                print(len(nvrtc.getCUBIN(program)) > 0)
            except nvrtc.NVRTCError:
                print(False)
        """,
        kernels.AXPY,
        kernels.WILD_WRITE,
        "__global__ void broken() { nonsense; }",
    )
    assert done.stdout.split() == ["True", "True", "False"], done.stderr


@pytest.fixture
def gpu_check(pytestconfig, tmp_path):
    def run(*options, **env):
        env |= {} if aioflow._platform.COMPILED else {"AIOFLOW_PURE": "1"}  # spares a build
        env["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "2"
        script = pytestconfig.rootpath / "tools" / "gpu-check"
        command = [sys.executable, script, "--wheels", tmp_path, *options]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )

    return run


def test_gpu_check_says_so_when_there_is_no_gpu(gpu_check, tmp_path):
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 3 and "no usable GPU" in done.stderr
    assert not (tmp_path / "gpu-check.md").exists()


def test_gpu_check_runs_its_tests_and_benchmarks_in_rehearsal(gpu_check, tmp_path):
    done = gpu_check("--rehearse", "nccl", "benchmarks")
    report = (tmp_path / "gpu-check.md").read_text()
    assert done.returncode in (0, 4), report
    assert "no GPU was used" in report and report.count("| at ") == 7
    assert "- nccl: passed" in report and "- chat: not asked for" in report


def test_gpu_check_refuses_to_start_without_what_a_stage_needs(gpu_check):
    done = gpu_check("--rehearse", "nccl", SIMULATED_NCCL="missing")
    assert done.returncode == 1 and "gpu-check: nccl: neither installed" in done.stderr


def test_gpu_check_has_written_a_failure_before_its_run_ends(gpu_check, tmp_path):
    (tmp_path / "sabotage.py").write_text(SABOTAGE)
    done = gpu_check(
        "--rehearse", "nccl", PYTHONPATH=str(tmp_path), PYTEST_ADDOPTS="-p sabotage -x"
    )
    report = (tmp_path / "gpu-check.md").read_text()
    assert done.returncode == 1 and "wrong on purpose" in report and "- nccl: FAILED" in report
