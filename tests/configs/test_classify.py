import json
import tarfile
from pathlib import Path

import pytest

Image = pytest.importorskip("PIL.Image")
transformers = pytest.importorskip("transformers")


def test_every_picture_gets_one_line_after_a_resume_on_other_ranks(run_example, cli):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 3}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    model.save_pretrained(folder := cli.folder / "model")
    (photos := cli.folder / "photos").mkdir()
    for number in range(5):
        Image.new("RGB", (9, 7), (50 * number, 0, 0)).save(photos / f"{number}.png")
    (photos / "bad.jpg").write_text("hello")
    with tarfile.open(photos / "shard.tar", "w") as shard:
        shard.add(photos / "0.png", "inner.png")
    output = cli.folder / "labels.jsonl"
    result = run_example("classify", input=photos, output=output, model=str(folder), batch_size=2)
    assert (result["classified"], result["corrupt"]) == (6, ["bad.jpg"])

    lines = output.read_text().splitlines(keepends=True)
    output.write_text("".join(lines[:2]) + lines[2][:20])  # as a kill would leave it
    config = Path(__file__).parents[2] / "configs/classify.yaml"
    arguments = {"input": photos, "output": output, "model": folder}
    cli("run", config, "--set=ranks=2", *[f"--set=args.{k}={v}" for k, v in arguments.items()])
    files = [json.loads(line)["file"] for line in output.read_text().splitlines()]
    assert sorted(files) == [*(f"{n}.png" for n in range(5)), "bad.jpg", "shard.tar/inner.png"]
