from pathlib import Path

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")
datasets = pytest.importorskip("sklearn.datasets")

DIGITS = Path(__file__).parents[2] / "configs/digits.yaml"
KMEANS = DIGITS.with_name("kmeans.yaml")


def test_digits_reaches_95_percent_on_held_out_rows_and_two_ranks_match_one(cli, run_example):
    result = run_example("digits")
    shared = cli("run", DIGITS, "--json", "--ranks", 2).json["result"]
    assert shared == pytest.approx(result, rel=1e-3)
    assert result.pop("accuracy") >= 0.95 and result.pop("loss") < 0.05
    assert result == {"train_rows": 1438, "test_rows": 359, "features": 64, "classes": 10}


@pytest.mark.parametrize(("column", "low", "high"), [("side", 0.9, 1), ("coin", 0.3, 0.7)])
def test_digits_learns_only_what_a_users_table_holds(run_example, capsys, column, low, high):
    random = np.random.default_rng(0)
    lines = ["a;b;side;coin"]
    for a, b in random.normal(size=(400, 2)):
        side, coin = "left" if a > b else "right", random.choice(["heads", "tails"])
        lines.append(f"{a * 1000:.2f};{b:.4f};{side};{coin}".replace(".", ","))
    Path("mine.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert low <= run_example("digits", data=Path("mine.csv"), label=column)["accuracy"] <= high
    assert f"predicting '{column}'" in capsys.readouterr().err


def test_kmeans_reduces_the_photograph_to_16_colours(cli):
    result = cli("run", KMEANS, "--json").json["result"]
    with Image.open(cli.folder / "out/kmeans.png") as written:
        reduced = np.asarray(written.convert("RGB"), dtype=float)
    original = datasets.load_sample_image("china.jpg")
    error = np.sqrt(np.mean((reduced - original) ** 2))
    median_cut = np.asarray(Image.fromarray(original).quantize(16).convert("RGB"), dtype=float)
    assert len(np.unique(reduced.reshape(-1, 3), axis=0)) == result["colours"] == 16
    assert error < np.sqrt(np.mean((median_cut - original) ** 2))
    assert result["rms_error"] == pytest.approx(error, rel=0.03)


def test_kmeans_keeps_a_users_few_colours_and_transparency(run_example):
    pixels = np.array([[[255, 0, 0, 255], [0, 9, 200, 128], [255, 0, 0, 0]]], dtype=np.uint8)
    Image.fromarray(pixels).save("logo.png")
    result = run_example("kmeans", image=Path("logo.png"), output=Path("a/b.png"))
    assert result["palette"] == ["#0009c8", "#ff0000"]
    with Image.open("a/b.png") as written:
        assert np.asarray(written).tolist() == pixels.tolist()


@pytest.mark.parametrize(
    ("name", "argument"), [("digits", "data"), ("kmeans", "image"), ("images", "folder")]
)
def test_a_missing_input_is_one_line(run_example, name, argument):
    with pytest.raises(SystemExit, match=r"^gone: No such file or directory$"):
        run_example(name, **{argument: Path("gone")})
