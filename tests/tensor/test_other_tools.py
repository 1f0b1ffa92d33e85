"""What scikit-learn, SciPy, einops, xarray and mypy make of tensors."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aioflow as af
from tests.support import REAL_GPU, SIMULATOR_PATH
from tests.tensor.standard import ONE_OF_EACH_KIND

pytestmark = pytest.mark.parametrize("aioflow_device", ["cpu"], indirect=True)

USERS_PROGRAM = """
    import asyncio
    from typing import Any, assert_type

    from numpy.typing import NDArray

    import aioflow as af

    def count(text: str) -> int:
        return len(text)

    async def fetch() -> bytes:
        return b""

    async def main() -> None:
        t = af.asarray([1.0, 2.0])
        assert_type(await t, NDArray[Any])
        assert_type(await af.softmax(2 * t[None] @ af.linalg.inv(af.eye(2))).sum(), NDArray[Any])
        assert_type(await af.submit(count, "text"), int)
        assert_type(await af.submit(fetch), bytes)
        assert_type(af.submit(fetch), af.Instruction[bytes])
        assert_type(af.submit(count, "text").result(), int)
        assert_type(await asyncio.gather(t, af.submit(fetch)), tuple[NDArray[Any], bytes])
        assert_type(af.exp(t) > 1, af.Tensor)
        assert_type(t == t, af.Tensor)
        assert_type(af.linalg.svd(t).S, af.Tensor)
        assert_type(af.where(t > 1), tuple[af.Tensor, ...])
        assert_type(t.shape, tuple[int, ...])
        t += 1
        assert_type(t, af.Tensor)

        # Under --strict, an ignore that hides no error is one itself.
        (await af.submit(count, "text")).upper()  # type: ignore[attr-defined]
        af.sum(t, axis="rows")  # type: ignore[arg-type]
        af.exp(t, t)  # type: ignore[call-arg]
        af.no_such_function(t)  # type: ignore[attr-defined]
"""


def test_array_api_libraries_give_numpys_results():
    for name in ("einops", "sklearn", "xarray"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    paths = [str(Path(af.__file__).parents[1]), *([] if REAL_GPU else [SIMULATOR_PATH])]
    env = {"SCIPY_ARRAY_API": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name("libraries.py"), *ONE_OF_EACH_KIND]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    problems = json.loads(done.stdout)
    assert len(problems) == 7 and not any(problems.values()), "\n".join(problems.values())


def test_a_users_mypy_knows_what_await_gives(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(textwrap.dedent(USERS_PROGRAM))
    # Found on the interpreter's path, it counts as installed: without py.typed it has no types.
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed" / "aioflow").symlink_to(Path(af.__file__).parent)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "installed")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
