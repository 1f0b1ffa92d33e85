import io
import json
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

Image = pytest.importorskip("PIL.Image")
transformers = pytest.importorskip("transformers")

CONFIG = Path(__file__).parents[2] / "configs/classify.yaml"
SIZES = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 3}


@pytest.fixture
def args(tmp_path):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**SIZES))
    model.save_pretrained(folder := tmp_path / "model")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (photos := tmp_path / "photos").mkdir()
    return {"input": photos, "output": tmp_path / "labels.jsonl", "model": str(folder)}


def png(size=(9, 7)):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shard(path, names, mode="w"):
    with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT) as shard:
        for name in names:
            member = tarfile.TarInfo(name.partition(">")[0])
            if ">" in name:
                member.type, member.linkname = tarfile.LNKTYPE, name.partition(">")[2]
            else:
                member.size = len(png())
            shard.addfile(member, io.BytesIO(png()))


def files(args):
    return sorted(json.loads(line)["file"] for line in args["output"].read_text().splitlines())


def flags(args):
    return [f"--set=args.{name}={value}" for name, value in args.items()]


def test_every_picture_gets_one_line_after_a_resume_on_other_ranks(run_example, cli, args):
    for number, size in enumerate([(9, 7), (1, 1), (3, 3), (1, 9000), (5, 1)]):
        (args["input"] / f"{number}.png").write_bytes(png(size))
    (args["input"] / "bad.jpg").write_text("hello")
    inner = [f"{number}.png" for number in range(6)]
    write_shard(args["input"] / "shard.tar", inner)  # left over, so both ranks read it
    result = run_example("classify", **args, batch_size=2)
    assert (result["classified"], result["corrupt"]) == (11, ["bad.jpg"])

    lines = args["output"].read_text().splitlines(keepends=True)
    args["output"].write_text("".join(lines[:2]) + lines[2][:20])  # as a kill would leave it
    result = cli("run", CONFIG, "--ranks=2", "--json", *flags(args)).json["result"]
    assert (result["classified"], result["corrupt"]) == (11, ["bad.jpg"])
    assert files(args) == [*inner[:5], "bad.jpg", *(f"shard.tar/{name}" for name in inner)]


def test_no_picture_of_a_shard_is_lost_in_silence(run_example, args):
    write_shard(args["input"] / "a.tar.gz", ["x.png", "x.png", "y.png>x.png", "z.png>no"], "w:gz")
    write_shard(whole := args["input"] / "whole.tar", ["1.png", "2.png", "3.png"])
    data = whole.read_bytes()
    whole.unlink()
    (args["input"] / "cut.tar").write_bytes(data[:1024])
    (args["input"] / "damaged.tar").write_bytes(data[:1024] + b"?" * 512 + data[1536:])
    for _ in range(2):
        result = run_example("classify", **args)
        assert result["corrupt"] == ["a.tar.gz/z.png", "cut.tar", "damaged.tar"]
        read = ["a.tar.gz/x.png", "a.tar.gz/x.png#2", "a.tar.gz/y.png"]
        read += ["cut.tar/1.png", "damaged.tar/1.png"]
        assert files(args) == sorted(read + result["corrupt"])


def test_an_output_is_continued_only_by_the_job_that_began_it(run_example, args, tmp_path):
    (other := tmp_path / "other").mkdir()
    for folder in args["input"], other:
        (folder / "1.png").write_bytes(png())
    run_example("classify", **args)
    with pytest.raises(SystemExit, match=r"was made with .*photos"):
        run_example("classify", **args | {"input": other})

    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), 2, 1); print(); input()"
    command = [sys.executable, "-uc", hold, f"{args['output']}.run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        with pytest.raises(SystemExit, match="another run is writing it"):
            run_example("classify", **args)
        running.send_signal(signal.SIGKILL)

    args["output"].write_text("my notes")
    with pytest.raises(SystemExit, match="line 1 is not one of this job's"):
        run_example("classify", **args)
    assert args["output"].read_text() == "my notes"


def test_a_model_with_no_trained_head_is_refused(run_example, args):
    (args["input"] / "1.png").write_bytes(png())
    transformers.ResNetModel(transformers.ResNetConfig(**SIZES)).save_pretrained(args["model"])
    with pytest.raises(SystemExit, match="not a trained classifier"):
        run_example("classify", **args)
