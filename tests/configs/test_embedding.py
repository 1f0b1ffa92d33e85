"""The code behind configs/embed.yaml."""

import asyncio
import codecs
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import aioflow as af

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

JOBS = Path(__file__).parents[2] / "configs/jobs"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AWKWARD = [
    "The night train to the coast leaves from platform four.",
    "",
    "Crêpes, 寿司 and 🥐 at\u2028the café",
    "   ",
    "This sentence is repeated until it is too long. " * 40,
    "a",
    "x" * 70_000,
    "Which platform does the sleeper to the seaside depart from?",
]


@pytest.fixture(scope="module")
def job():
    names = ["embed", "bert", "model_folder", "pretrained", "text_lines"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(JOBS)
        modules = {name: importlib.import_module(name) for name in names}
    for name in names:
        del sys.modules[name]
    return SimpleNamespace(**modules)


@pytest.fixture(scope="module")
def folder(job):
    try:
        return job.pretrained.find_model(MODEL)
    except job.pretrained.BadModel as error:
        pytest.skip(f"needs a download: {error}")


@pytest.fixture(scope="module")
def reference(folder):
    """The transformers library's states for one line, with no padding."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    model = transformers.BertModel.from_pretrained(folder)

    @torch.inference_mode()
    def states(line):
        tokens = tokenizer(line, truncation=True, max_length=256, return_tensors="pt")
        return model(**tokens).last_hidden_state[0].numpy()

    return states


@pytest.fixture
def run(job, tmp_path, monkeypatch, aioflow_session):
    monkeypatch.chdir(tmp_path)
    return lambda **args: asyncio.run(job.embed.main(**args))


@pytest.fixture
def own_folder(folder, tmp_path):
    """A copy of the model in which to replace files."""
    return shutil.copytree(
        folder, tmp_path / "model", copy_function=lambda old, new: Path(new).symlink_to(old)
    )


def replace(path, text):
    path.unlink()
    path.write_text(text)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_users_file_agrees_with_transformers(job, run, folder, reference, monkeypatch, device):
    af.configure(device=device)
    monkeypatch.setattr(job.embed, "SORTED_TOGETHER", 5)
    lines = AWKWARD if device == "cpu" else AWKWARD[1:3]
    Path("mine.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = run(text=Path("mine.txt"), model=str(folder), batch_size=2)
    found = np.load(result.pop("output"))
    expected = [unit(reference(line).mean(axis=0)) for line in lines]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0, strict=True)
    if device == "cpu":
        assert result == {"lines": 8, "dimensions": 384, "blank_lines": 2, "truncated_lines": 2}
    assert [each.name for each in Path("out").iterdir()] == ["embeddings.npy"]


def test_the_config_pairs_up_the_sample_sentences(folder, tmp_path):
    command = [sys.executable, "-m", "aioflow_cli", "run", JOBS.parent / "embed.yaml", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1])["status"] == "ok", done.stderr
    assert "embed: 24/24" in done.stderr
    vectors = np.load(tmp_path / "out/embeddings.npy")
    nearest = np.argmax(vectors @ vectors.T - np.eye(24), axis=1)
    assert nearest.tolist() == [row ^ 1 for row in range(24)]


def test_a_model_may_pool_by_its_first_token(run, own_folder, reference):
    replace(own_folder / "1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    Path("one.txt").write_text(AWKWARD[0])
    found = np.load(run(text=Path("one.txt"), model="model")["output"])
    np.testing.assert_allclose(found[0], unit(reference(AWKWARD[0])[0]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"model_type": "mpnet"}', "its model_type is 'mpnet'; only 'bert'"),
        ("config.json", "{}", "the model lacks 'num_attention_heads'"),
        ("config.json", "{", "config.json: Expecting"),
        ("modules.json", '[{"type": "models.Dense"}]', "its models.Dense module is not supported"),
        ("1_Pooling/config.json", '{"pooling_mode_max_tokens": true}', "pooling by max_tokens"),
        ("model.safetensors", "version https://git-lfs", "cannot load .*model.safetensors"),
        ("tokenizer.json", "[]", "tokenizer.json: "),
    ],
)
def test_a_model_that_would_give_wrong_vectors_is_refused(run, own_folder, name, text, message):
    replace(own_folder / name, text)
    with pytest.raises(SystemExit, match=message):
        run(model="model")
    assert not Path("out").exists()


def test_bad_arguments_are_named(job, run, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    Path("text.npy").write_text("words")
    for args, message in [
        ({"text": Path("gone.txt")}, "gone.txt: No such file"),
        ({"batch_size": 0}, "batch_size must be positive"),
        ({"output": Path("a.csv")}, "must be a .npy file"),
        ({"text": Path("text.npy"), "output": Path("text.npy")}, "this is the input"),
        ({"encoding": "rot13"}, "'rot13' is not a text encoding"),
        ({"model": "./gone"}, r"\./gone: not a folder$"),
        ({"model": "."}, "the model has no config.json and no model.safetensors"),
        ({}, "its download failed: no route$"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(**args)


def test_an_earlier_output_survives_a_run_that_stops(job, tmp_path):
    output = tmp_path / "vectors.npy"
    output.write_text("earlier")
    with pytest.raises(asyncio.CancelledError), job.embed.npy_file(output, (2, 3)):
        raise asyncio.CancelledError
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "earlier"
    with pytest.raises(SystemExit, match="cannot write it: Not a directory"):
        job.embed.npy_file(output / "below.npy", (2, 3)).__enter__()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_lines_are_read_as_an_editor_shows_them(job, tmp_path, end, encoding):
    lines = ["é\u2028\x0c\x85z", "", " ", "last"]
    for tail in ("", end):
        (tmp_path / "a.txt").write_bytes(f"\ufeff{end.join(lines)}{tail}".encode(encoding))
        assert job.text_lines.read_lines(tmp_path / "a.txt", "cp1252") == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\ntwo\r\ncafé".encode("cp1252"), "a.txt:3: not in the encoding utf-8; name its own"),
        (codecs.BOM_UTF16_LE + b"a\0\n\0b", "a.txt:2: .* the file is damaged"),
        ("plain".encode("utf-16-le"), "a.txt:1: a zero byte"),
        (b"\xef\xbb\xbf \r\n", "there is no text in it"),
    ],
)
def test_bad_text_is_refused_with_its_line(job, tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(job.text_lines.BadText, match=message):
        job.text_lines.read_lines(tmp_path / "a.txt")


def test_another_encoding_can_be_named(job, tmp_path):
    (tmp_path / "a.txt").write_bytes("寿司\n".encode("shift_jis"))
    assert job.text_lines.read_lines(tmp_path / "a.txt", "shift_jis") == ["寿司"]
