import os
import pickle
import pickletools
import subprocess
import sys
import threading

import numpy as np
import pytest

import aioflow as af
from tests.support import run_python
from tests.tensor.standard import ONE_OF_EACH_KIND

# Written by version 0.1.0: asarray([[1, 2], [3, 4]], int8), and Generator(3) after normal(2).
RELEASED_TENSOR = bytes.fromhex(
    "800495ef000000000000008c0966756e63746f6f6c73948c077061727469616c9493948c1761696f666c6f772e74"
    "656e736f722e6372656174696f6e948c076173617272617994939485945294286805297d948c0664657669636594"
    "8c0363707594734e7494628c166e756d70792e5f636f72652e6d756c74696172726179948c0c5f7265636f6e7374"
    "727563749493948c056e756d7079948c076e6461727261799493944b0085944301629487945294284b014b024b02"
    "8694680f8c0564747970659493948c02693194898887945294284b038c017c944e4e4e4affffffff4affffffff4b"
    "007494628943040102030494749462859452942e"
)
RELEASED_GENERATOR = (
    b"\x80\x02caioflow.tensor.random\nGenerator\nq\x00)\x81q\x01}q\x02(X\x07\x00\x00\x00_seededq"
    b"\x03\x88X\x06\x00\x00\x00_stateq\x04K\x03citertools\ncount\nq\x05K\x01\x85q\x06Rq\x07\x86q"
    b"\x08ub."
)


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_value_shape_dtype_and_device_are_kept(protocol):
    base = af.arange(6, dtype=af.float16)
    tensors = [base[::-1], base[2], base[:0], base[base > 3], af.broadcast_to(base, (2, 6))]
    tensors.append(base.to_device("cpu") + 1)
    for ours, theirs in zip(pickle.loads(pickle.dumps(tensors, protocol)), tensors, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
        assert ours.device is theirs.device
        ours += 1  # it has memory of its own
    assert base.sum().item() == 15
    assert pickle.loads(pickle.dumps(base.device, protocol)) is base.device


def test_pickling_waits_for_earlier_writes(gate):
    class OpensTheGate:
        def __reduce__(self):
            threading.Thread(target=gate.open).start()
            return int, ()

    tensor = af.zeros(3)
    gate.hold(tensor)
    tensor += 7
    assert pickle.loads(pickle.dumps([OpensTheGate(), tensor]))[1].tolist() == [7, 7, 7]


def test_a_pickle_names_only_a_public_path():
    steps = pickletools.genops(pickle.dumps(af.ones(2), 2))
    assert [name for _, name, _ in steps if "aioflow" in str(name)] == ["aioflow asarray"]


@pytest.mark.parametrize("aioflow_device", ONE_OF_EACH_KIND, indirect=True)
def test_old_and_new_pickles_load_in_a_fresh_process_without_a_gpu():
    program = (
        "import pickle, sys\n"
        "for _ in range(2):\n"
        "    t = pickle.load(sys.stdin.buffer)\n"
        "    print(t.tolist(), t.dtype, t.device)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=RELEASED_TENSOR + pickle.dumps(af.ones(2)),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
    )
    expected = ["[[1, 2], [3, 4]] int8 cpu", "[1.0, 1.0] float64 cpu"]
    assert done.stdout.decode().splitlines() == expected, done.stderr


def test_released_pickles_find_functions_and_classes_that_have_moved():
    assert pickle.loads(b"caioflow.tensor.neural\nrelu\n.") is af.relu
    assert pickle.loads(b"caioflow.tensor.sorting\nTopKResult\n.") is type(af.topk(af.ones(1), 1))


def test_a_released_generator_goes_on_where_it_was():
    expected = af.random.Generator(3)
    expected.normal(2)
    assert pickle.loads(RELEASED_GENERATOR).normal(2).tolist() == expected.normal(2).tolist()


def test_released_pickles_of_resources_errors_and_stats_load_in_a_fresh_process():
    done = run_python("""
        import pickle

        names = "graphs.tracing TraceError,serving.results BatchError,runtime.session Stats"
        for name in names.split(","):
            print(pickle.loads("caioflow.{}\\n{}\\n.".format(*name.split()).encode()).__name__)
        state = b"N(Vname\\nVlog\\nVwriter\\nNd\\x86b."
        print(pickle.loads(b"caioflow.runtime.resource\\nResource\\n)\\x81" + state))
    """)
    assert done.stdout.split() == ["TraceError", "BatchError", "Stats", "Resource('log')"], (
        done.stderr
    )
