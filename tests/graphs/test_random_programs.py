"""Random programs give NumPy's values eagerly, and as graphs on each back end.

AIOFLOW_TEST_PROGRAMS sets how many each back end runs, and AIOFLOW_TEST_FIRST_PROGRAM the first
seed. For thousands, also pass `--timeout=0`.
"""

import os

import numpy as np

import aioflow as af
from aioflow.graphs.backends import cpu, native
from aioflow.graphs.execution import program as traced
from aioflow.tensor import UFUNCS
from aioflow.tensor.core import blockwise
from tests.graphs.programs import TOLERANCE, Program

FIRST = int(os.environ.get("AIOFLOW_TEST_FIRST_PROGRAM", "0"))
QUICK_SHARE = {"numpy": 100, "native": 30, "cuda": 4}


def check(program, wrap, calls):
    captured = {key: af.asarray(program.inputs[key], copy=True) for key in program.captured}

    def function(arguments):
        values = program.run(af, arguments | captured)
        return [values[key] for key in program.returned]

    step = wrap(function)
    for _ in range(calls):
        inputs = {key: af.asarray(x, copy=True) for key, x in program.inputs.items()}
        for key, each in captured.items():
            each[...] = inputs[key]
        results = step({key: x for key, x in inputs.items() if key not in captured})
        found = [*results, *(inputs | captured).values()]
        names = [*program.returned, *inputs]
        for name, ours, theirs in zip(names, found, program.expected, strict=True):
            if theirs.dtype.kind in "fc":
                np.testing.assert_allclose(
                    ours.numpy(), theirs, TOLERANCE, TOLERANCE, err_msg=name, strict=True
                )
            else:
                np.testing.assert_array_equal(ours.numpy(), theirs, name, strict=True)


def test_random_programs_agree_with_numpy(backend, monkeypatch):
    count = int(os.environ.get("AIOFLOW_TEST_PROGRAMS", QUICK_SHARE[backend]))
    for seed in range(FIRST, FIRST + count):
        program = Program(seed)
        if backend == "cuda" and any(name in str(program) for name in ("irfft", "fft.hfft")):
            continue  # a GPU defines these only for Hermitian data
        with monkeypatch.context() as patch:
            if seed % 3 == 0:  # as if its tensors were large
                patch.setattr(blockwise, "BLOCK_ELEMENTS", 24)
                patch.setattr(cpu, "_MIN_BLOCKWISE_ELEMENTS", 2)
                patch.setattr(native, "SPLIT_ELEMENTS", 32)
            if seed % 4 == 1:  # as if it were long, and called on an event loop
                patch.setattr(traced, "_MIN_OPS_TO_DEFER", 1)
                patch.setattr(traced, "running_loop", object)
            try:
                if backend != "native":  # eager ops run as they do on "numpy"
                    check(program, lambda function: function, calls=1)
                # A GPU captures the second call and replays the third.
                check(program, af.graph, calls=3 if backend == "cuda" else 2)
            except Exception as error:
                error.add_note(f"seed {seed}:\n{program}")
                raise


def test_out_applies_each_ufunc_once(backend):
    def function(library, reals, integers, outs):
        reals, integers = [[row * 1 for row in each] for each in (reals, integers)]  # so all fuse
        for (name, ufunc), out in zip(UFUNCS.items(), outs, strict=True):
            operands = integers if name.startswith("bitwise") else reals
            operands = [reals[0] + 1] if name == "acosh" else operands
            getattr(library, name)(*operands[: ufunc.nin], out=out)

    reals, integers = np.array([[0.25, 0.5, 0.75], [0.5, 0.125, 0.75]]), np.arange(6).reshape(2, 3)
    expected = np.zeros((len(UFUNCS), 3))
    function(np, reals, integers, expected)
    found = [af.zeros(3) for _ in UFUNCS]
    af.graph(function)(af, af.asarray(reals), af.asarray(integers), found)
    np.testing.assert_allclose([each.numpy() for each in found], expected, rtol=1e-12)
