import os
from pathlib import Path

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")

IMAGES = Path(__file__).parents[2] / "configs/images.yaml"


@pytest.fixture
def photos(cli):
    folder = cli.folder / "photos"
    (folder / "album.jpg").mkdir(parents=True)
    Image.new("L", (30, 9), 51).save(folder / "grey.PNG")
    Image.new("CMYK", (9, 30), (255, 0, 0, 0)).save(folder / "album.jpg/cyan.JPG", quality=100)
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(folder / "clear.png")
    Image.fromarray(np.tile(np.uint8([0, 255]), (8, 4))).save(folder / "stripes.bmp")
    (folder / "cut\x1b.jpg").write_bytes((folder / "album.jpg/cyan.JPG").read_bytes()[:200])
    for stray in ("notes.txt", "._grey.PNG"):
        (folder / stray).write_text("hello")
    os.mkfifo(folder / "pipe.png")
    return ["run", IMAGES, "--json", "--set=args.folder=photos", "--set=args.size=8"]


def test_a_users_folder_with_odd_modes_strays_and_a_corrupt_file(cli, photos):
    done = cli(*photos, "--set=args.batch_size=2", "--set=args.processes=true")
    result = done.json["result"]
    assert (result["images"], result["stray_files"], result["corrupt"]) == (4, 3, ["cut\x1b.jpg"])
    assert "skipping 'photos/cut\\x1b.jpg': " in done.err and "3/3" in done.err
    colours = np.array([[0.2] * 3, [0, 1, 1], [1] * 3] * 2 + [[0] * 3, [1] * 3])
    assert result["mean"] == pytest.approx(colours.mean(0), abs=0.003)
    assert result["std"] == pytest.approx(colours.std(0), abs=0.003)
    assert result["sharpest"] == "stripes.bmp"


def test_a_corrupt_file_can_stop_the_job(run_example, photos):
    with pytest.raises(SystemExit, match=r"^'photos/cut\\x1b.jpg': "):
        run_example("images", folder=Path("photos"), size=8, skip_corrupt=False)


def test_with_no_folder_it_crops_the_sample_photographs(run_example):
    pytest.importorskip("sklearn")
    result = run_example("images", random_crops=17)
    assert (result["images"], result["batches"], result["sharpest"]) == (2, 2, Path("china.jpg"))
