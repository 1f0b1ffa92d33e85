import json
import os

import pytest

import aioflow as af

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def write_index(folder, **shard_of):
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": 24}, "weight_map": shard_of})
    )


def values(path):
    return {name: each.item() for name, each in af.load(path).result().items()}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    af.save(folder / FIRST, {"a": 1, "b": 2}, metadata={"format": "pt"}).result()
    af.save(folder / SECOND, {"c": 3}).result()
    write_index(folder, a=FIRST, b=f"./{FIRST}", c=SECOND)
    return folder


def test_an_index_or_its_folder_gives_every_shard(model):
    for path in model, f"{model}/", model / INDEX:
        assert values(path) == {"a": 1, "b": 2, "c": 3}
    assert af.load(model).result().metadata == {"format": "pt"}


def test_files_may_be_links_as_in_the_hub_cache(model):
    for number, file in enumerate(list(model.iterdir())):
        file.symlink_to(file.rename(model.parent / f"blob{number}"))
    assert values(model) == values(model / INDEX) == {"a": 1, "b": 2, "c": 3}


def test_the_file_that_a_folder_means(tmp_path):
    af.save(tmp_path / "adapter.safetensors", {"a": 1})
    assert values(tmp_path) == {"a": 1}
    af.save(tmp_path / "other.safetensors", {"a": 2})
    with pytest.raises(ValueError, match=r"name one of 'adapter\.safetensors', 'other\."):
        values(tmp_path)
    af.save(tmp_path / "model.safetensors", {"a": 3})
    assert values(tmp_path) == {"a": 3}


def test_a_checkpoint_may_be_called_json(tmp_path):
    af.save(tmp_path / "a.json", {"a": 1})
    assert values(tmp_path / "a.json") == {"a": 1}


@pytest.mark.parametrize("name", ["", INDEX])
def test_a_load_keeps_program_order_with_saves_of_its_shards(model, gate, name):
    late = af.full((), 4)
    gate.hold(late)
    af.save(model / FIRST, {"a": late, "b": 2})
    loading = af.load(model / name)
    saving = af.save(model / SECOND, {"c": 5})
    gate.open()
    assert [each.item() for each in loading.result().values()] == [4, 2, 3]
    saving.result()


def test_a_missing_shard_or_index_is_named(model):
    os.remove(model / SECOND)
    with pytest.raises(FileNotFoundError, match=f"a shard of '.*{INDEX}'.*{SECOND}"):
        values(model)
    os.remove(model / INDEX)
    with pytest.raises(ValueError, match=f"has shards such as '{FIRST}', but no {INDEX}"):
        values(model)


def test_a_name_in_two_shards(model):
    af.save(model / SECOND, {"c": 3, "a": 9})
    with pytest.raises(ValueError, match=f"has 'a' in two shards, '{FIRST}' and '{SECOND}'"):
        values(model)


def test_bad_indexes_are_explained(model):
    af.save(outside := model.parent / "outside.safetensors", {"c": 3}).result()
    for shard, message in {
        "../outside.safetensors": "outside its folder",
        str(outside): "outside its folder",
        "a\0": "not the name of a file",
        FIRST: "puts 'c' in the shard .* which does not hold it",
        INDEX: "is not a safetensors file",
        3: 'no "weight_map"',
    }.items():
        write_index(model, a=FIRST, c=shard)
        with pytest.raises(ValueError, match=message):
            values(model)
    (model / INDEX).write_text("{")
    with pytest.raises(ValueError, match="is not valid JSON"):
        values(model)
