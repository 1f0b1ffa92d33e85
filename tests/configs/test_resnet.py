from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

CONFIG = Path(__file__).parents[2] / "configs/resnet50.yaml"


@pytest.mark.timeout(300)
def test_two_ranks_learn_a_users_classes_and_one_resumes(cli, run_example):
    for name, colour in {"dark": 20, "light": 230}.items():
        (cli.folder / "pets" / name).mkdir(parents=True)
        for number in range(4):
            Image.new("L", (40, 50), colour + number).save(cli.folder / f"pets/{name}/{number}.PNG")
    options = {"data": Path("pets"), "checkpoint": Path("pets.safetensors"), "size": 33}
    settings = [f"--set=args.{name}={value}" for name, value in options.items()]
    first = cli("run", CONFIG, "--json", "--set=args.steps=2", *settings).json
    assert (first["ranks"], first["result"]["steps"], first["result"]["classes"]) == (2, 2, 2)
    before = load_file(cli.folder / "pets.safetensors")
    weights = sum(each.size for name, each in before.items() if name.startswith("momentum."))
    assert weights == 25_557_032 - 998 * 2049  # ResNet-50's, with 2 classes for its 1,000

    second = run_example("resnet50", steps=4, batch_size=8, **options)
    after = load_file(cli.folder / "pets.safetensors")
    assert second["steps"] == after["bn1.num_batches_tracked"] == 4
    assert second["first_loss"] != first["result"]["first_loss"]
    assert second["loss"] < first["result"]["first_loss"]
    assert not np.array_equal(before["fc.weight"], after["fc.weight"])


def test_a_folder_without_classes_is_one_line(run_example):
    Image.new("L", (40, 40)).save("lone.png")
    with pytest.raises(SystemExit, match=r"^\.: expected two or more folders of pictures"):
        run_example("resnet50", data=Path())
