import errno
import json
import os
import pickle
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import aioflow as af
from aioflow.checkpoints import atomic_write
from tests.support import boom, run_python

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
FIRST_RELEASE = Path(__file__).with_name("first_release.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["unnamed", "named"])
def either_temporary_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(atomic_write, "_open_unnamed", lambda folder: None)


def samples():
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in DTYPES.split()}
    return arrays | {"empty": np.zeros((0, 3)), "0-d": np.array(2.5), 'é\n"': np.ones(3, "int8")}


def assert_holds(loaded, arrays):
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), array, strict=True)


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="U8", shape=(2,), span=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


async def test_the_library_reads_what_is_saved(path, aioflow_device):
    await af.save(path, {k: af.asarray(v) for k, v in samples().items()}, metadata={"a": "ü"})
    assert_holds(safetensors.numpy.load_file(path), samples())
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"a": "ü"}
    assert list(await af.load(path)) == list(samples())


def test_what_the_library_saves_is_loaded(path, aioflow_device):
    safetensors.numpy.save_file(samples(), path, metadata={"step": "3"})
    loaded = af.load(path).result()
    assert_holds(loaded, samples())
    assert loaded.metadata == {"step": "3"}
    assert {each.device for each in loaded.values()} == {af.zeros(1).device}
    assert af.load(path, device="cpu").result()["int8"].device == "cpu"
    loaded["int8"] += 1
    assert loaded["int8"].numpy()[0, 0] == 1


def test_a_file_of_the_first_release_still_opens():
    loaded = af.load(FIRST_RELEASE).result()
    assert_holds(loaded, samples())
    assert loaded.metadata == {"release": "0.1.0"}


def test_views_host_values_and_late_shapes(path, aioflow_device):
    array = np.arange(60_000.0).reshape(200, 300)
    x = af.asarray(array)
    host = np.ones(2, ">i4")
    tensors = {"t": x.T, "step": x[::-2, 1], "wide": af.broadcast_to(x[0], (2, 300))}
    saving = af.save(tensors | {"late": x[x < 3], "host": host, "n": 7}, str(path))
    host[:] = 0
    saving.result()
    expected = {"t": array.T, "step": array[::-2, 1], "wide": array[[0, 0]]}
    expected |= {"late": array[0, :3], "host": np.ones(2, "i4"), "n": np.array(7)}
    assert_holds(af.load(path).result(), expected)


def test_nothing_at_all(path):
    af.save(path=path, tensors={}).result()
    assert af.load(path).result() == safetensors.numpy.load_file(path) == {}
    assert af.load(path).result().metadata == {}


def test_bfloat16_is_widened_exactly(path):
    bits = np.array([0x3F80, 0xC049, 0x7F80, 0x0001], "<u2").tobytes()
    path.write_bytes(raw({"w": entry("BF16", [3], [0, 6]), "s": entry("BF16", [], [6, 8])}, bits))
    expected = {"w": np.float32([1, -3.140625, np.inf]), "s": np.float32(2.0**-133)}
    assert_holds(af.load(path).result(), expected)


@pytest.mark.parametrize("shape", [(), (3,), (300, 400)])
def test_bfloat16_is_saved_and_can_be_kept(path, shape):
    array = np.random.default_rng(0).normal(size=shape).astype(af.bfloat16)
    af.save(path, {"w": af.asarray(array).T, "half": np.float16(1)}).result()
    with safetensors.safe_open(path, "np") as file:
        assert file.get_slice("w").get_dtype() == "BF16"
    assert_holds(af.load(path, widen=False).result(), {"w": array.T, "half": np.float16(1)})
    assert_holds(af.load(path).result(), {"w": array.T.astype("f4"), "half": np.float16(1)})


def test_saves_and_loads_keep_program_order(path, gate, aioflow_device, monkeypatch):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    monkeypatch.chdir(path.parent)
    x = af.zeros(50_000)
    gate.hold(x)
    loads = []
    for _ in range(5):
        af.save(link, {"x": x})
        x += 1
        loads.append(af.load(path.name))
    af.save(path, {"x": af.full(1, 9.0)})  # ready first, but last in the order
    monkeypatch.chdir("/")
    assert not path.exists()
    gate.open()
    assert [set(each.result()["x"].numpy()) for each in loads] == [{n} for n in range(5)]
    assert af.load(link).result()["x"].item() == 9
    assert link.is_symlink()


def test_updates_do_not_wait_for_the_disk(path, gate, monkeypatch):
    monkeypatch.setattr(os, "fsync", gate)
    x = af.zeros(50_000)
    saving = af.save(path, {"x": x})
    x += 1
    assert x.numpy()[0] == 1
    assert not saving.done()
    gate.open()
    assert af.load(path).result()["x"].numpy()[0] == 0


def test_a_spoilt_tensor_or_a_cancellation_leaves_the_old_file(path, gate, either_temporary_file):
    af.save(path, {"x": 1}).result()
    spoilt, held = af.zeros(2), af.zeros(2)
    af.submit(boom, writes=[spoilt])
    with pytest.raises(ValueError, match="boom"):
        af.save(path, {"x": spoilt}).result()
    gate.hold(held)
    assert af.save(path, {"x": held}).cancel()
    gate.open()
    assert af.load(path).result()["x"].item() == 1
    af.session().reset()
    assert os.listdir(path.parent) == [path.name]


def test_permissions_are_kept(path, either_temporary_file):
    plain = path.with_name("plain")
    plain.touch()
    af.save(path, {}).result()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    af.save(path, {}).result()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_full_disk_and_kills_leave_the_old_file_and_no_litter(path):
    source = """
        import resource
        from aioflow.checkpoints import atomic_write
        path = sys.argv[1]
        if sys.argv[2] == "named":
            atomic_write._open_unnamed = lambda folder: None
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            af.save(path, {"x": af.zeros(10_000)}).result()
        except OSError as error:
            print(error.errno, error.filename, len(os.listdir(os.path.dirname(path))), flush=True)
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        af.save(path, {"x": 2}).result()
    """
    af.save(path, {"x": 1}).result()
    for kind, files_left in ("named", 2), ("unnamed", 1):
        killed = run_python(source, path, kind)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert killed.stdout == f"{errno.EFBIG} {path} 1\n"
        assert len(os.listdir(path.parent)) == files_left
        assert af.load(path).result()["x"].item() == 1


def test_a_temporary_file_that_is_being_written_is_not_removed(path, monkeypatch):
    monkeypatch.setattr(atomic_write, "_open_unnamed", lambda folder: None)
    new = atomic_write.AtomicWrite(str(path))
    atomic_write._remove_abandoned(str(path.parent), -1)
    new.commit()
    new.close()
    assert os.listdir(path.parent) == [path.name]


def test_a_save_that_nobody_awaits_is_finished_at_exit(path):
    ended = run_python("af.save(sys.argv[1], {'x': af.ones(100_000) * 3})", path)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert af.load(path).result()["x"].numpy()[-1] == 3


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for call in af.load, lambda path: af.save(path, {}):
        with pytest.raises(FileNotFoundError, match=r"No such file.*missing/a'"):
            call(tmp_path / "missing" / "a").result()
        with pytest.raises(IsADirectoryError):
            call(tmp_path).result()
        with pytest.raises((OSError, ValueError), match="ot a regular file"):
            call(pipe).result()
        with pytest.raises(ValueError, match="not the name of a file"):
            call("")
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(2),), "expected tensors by name"),
        (({b"w": 2},), "name must be a string, not bytes"),
        (({"\udc80": 2},), "not valid Unicode"),
        (({"__metadata__": 2},), "reserves the name"),
        (({"model": {(0, 1): 1}},), "a key must be text or a number"),
        (({"name": "first"},), "put it in metadata"),
        (({"a": {"w": object()}},), "'a.w' is object; a checkpoint holds"),
        (({"w": 1j},), "'w' is complex128"),
        (({}, {"step": 3}), r"metadata\['step'\] must be a string, not int"),
    ],
)
def test_bad_arguments_raise_at_the_call(path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        af.save(path, *arguments)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"some text, long enough", "is not a safetensors file"),
        (b"PK\x03\x04" + bytes(40), "a zip archive"),
        (pickle.dumps({"w": [1.0] * 9}), "a pickle"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (raw(b"{nope"), "not valid JSON"),
        (raw(b'{"a":' + b"[" * 100_000), "not valid JSON"),
        (raw(b'{"a":1,"a":2}'), "has 'a' twice"),
        (raw({"__metadata__": {"a": 1}}), "metadata is not"),
        (raw({"a": entry(shape=[-2])}, b"12"), "'a' lacks a valid"),
        (raw({"a": entry("F8_E4M3")}, b"12"), "'a' as 'F8_E4M3'"),
        (raw({"a": entry(shape=[3])}, b"12"), "'a' has 2 bytes"),
        (raw({"a": entry(), "b": entry()}, b"12"), "'b' does not start"),
        (raw({"a": entry()}, b"123"), "1 bytes follow"),
        (raw({"a": entry(shape=[2**60], span=[0, 2**60])}), "is truncated"),
        (raw({"a": entry(shape=[0, 2**70], span=[0, 0])}), "no array can have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"load: '{path}' .*{message}"):
        af.load(path).result()


def test_every_truncation_is_noticed(path):
    whole = raw({"a": entry()}, b"12")
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated"):
            af.load(path).result()
