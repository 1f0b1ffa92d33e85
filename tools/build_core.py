"""Compiles the core with mypyc: `python tools/build_core.py`. It is also the package's build hook.

The binaries go to `aioflow/_compiled`, where `aioflow/_platform/compiled.py` looks for them.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULES = """
    _platform/frames _platform/interrupts
    runtime/core/failure runtime/core/nesting runtime/core/node runtime/core/ownership
    runtime/core/pool runtime/core/record runtime/core/run_queue runtime/core/scheduler
    runtime/core/producers runtime/pytree
    runtime/arguments runtime/issuing runtime/operations runtime/session_state runtime/submission
    runtime/execution/call runtime/execution/in_caller runtime/execution/polling
    runtime/execution/worker
    tensor/core/checks tensor/core/dispatch tensor/core/fetch tensor/core/kernels tensor/core/layout
    tensor/core/memory_stats tensor/core/op tensor/core/spec tensor/core/storage tensor/core/tensor
    tensor/core/view_ops tensor/interop/from_host
    graphs/cache graphs/execution/program graphs/execution/replay graphs/execution/workspaces
    graphs/execution/executable graphs/execution/views
    graphs/passes/frame_ops monitor/trace/recorder
"""
SOURCES = {f"aioflow.{each.replace('/', '.')}": f"aioflow/{each}.py" for each in MODULES.split()}
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
MANIFEST = f"sources{SUFFIX}.txt"
GROUP = "aioflow._compiled.core"

# Run in a process of its own, since mypyc changes setuptools and ends the process on an error.
_SETUP = f"""
import sys
from mypyc.build import mypycify
from setuptools import setup

work, *sources = sys.argv[1:]
flags = ["--config-file=", "--always-true=MYPYC", "--follow-imports=silent", "--cache-dir", work]
modules = mypycify(
    [*flags, *sources], target_dir=work, group_name={GROUP!r}, opt_level="2", debug_level="0"
)
for module in modules:  # a newer compiler's warnings must not cost users the speed
    module.extra_compile_args = [each for each in module.extra_compile_args if each != "-Werror"]
folders = [f"--build-lib={{work}}/lib", f"--build-temp={{work}}/temp"]
setup(ext_modules=modules, packages=[], script_args=["--quiet", "build_ext", *folders])
"""


class BuildError(Exception):
    pass


def build(root: Path, binaries: Path) -> None:
    """Bring the folder `binaries` up to date with the source under `root`."""
    checksums = "".join(
        f"{name} {zlib.crc32((root / path).read_bytes())}\n" for name, path in SOURCES.items()
    )
    manifest = binaries / MANIFEST
    if manifest.exists() and manifest.read_text() == checksums:
        return
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    if shutil.which(compiler) is None:
        raise BuildError(f"there is no C compiler ({compiler})")
    with tempfile.TemporaryDirectory() as work:
        # From a copy, so that setuptools finds no project file to act on.
        ignored = shutil.ignore_patterns("_compiled", "__pycache__")
        shutil.copytree(root / "aioflow", Path(work, "source", "aioflow"), ignore=ignored)
        command = [sys.executable, "-c", _SETUP, work, *SOURCES.values()]
        done = subprocess.run(command, cwd=Path(work, "source"), capture_output=True, text=True)
        if done.returncode:
            raise BuildError(done.stdout + done.stderr)
        binaries.mkdir(parents=True, exist_ok=True)
        for old in binaries.glob(f"*{SUFFIX}*"):
            old.unlink()  # not overwritten: a running process may have it mapped
        library = Path(work, "lib")
        for binary in library.rglob(f"*{SUFFIX}"):
            dotted = ".".join(binary.relative_to(library).parts)
            shutil.copy(binary, binaries / dotted.removeprefix("aioflow._compiled."))
    manifest.write_text(checksums)


class CoreHook(BuildHookInterface):
    """If the core cannot be compiled, the package is built without it and runs interpreted."""

    def initialize(self, version: str, build_data: dict) -> None:
        if os.environ.get("AIOFLOW_PURE", "").strip().lower() in ("1", "true", "yes", "on"):
            return
        binaries = Path(self.root, "aioflow", "_compiled")
        try:
            build(Path(self.root), binaries)
        except BuildError as error:
            self.app.display_warning(f"aioflow's core will run interpreted: {error}")
            return
        if version != "editable":
            for each in binaries.glob(f"*{SUFFIX}*"):
                build_data["force_include"][str(each)] = f"aioflow/_compiled/{each.name}"
            build_data["pure_python"], build_data["infer_tag"] = False, True


if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent.parent
    try:
        build(checkout, checkout / "aioflow" / "_compiled")
    except BuildError as error:
        sys.exit(f"the core was not compiled: {error}")
