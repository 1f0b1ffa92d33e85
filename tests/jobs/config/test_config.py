import codecs
import json
import math

import pytest

from aioflow.jobs.config.errors import ConfigError
from aioflow.jobs.config.schema import load_config

CLEAN = (
    "name: café 数\nentry: job.py:main\nargs:\n  lr: 1e-3\n  note: |\n    a\n    b\ntimeout: 10m\n"
)


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, ranks=None):
        path = tmp_path / "train.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, overrides, ranks=ranks)

    return load


def args_of(config):
    return {name: node.unwrap() for name, node in config.args.items()}


def test_only_entry_is_required(load):
    config = load("entry: job.py\nargs:\nenv:\ntimeout:\n")
    assert (config.name, config.entry, config.ranks) == ("train", "job.py", 1)
    assert (config.args, config.env, config.device, config.timeout) == ({}, {}, None, None)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace(": ", ":\t").replace("main\n", "main\t# why\n\t\n"),
        f"%YAML 1.2\n---\n{CLEAN}...\n---\n",
    ],
    ids=range(11),
)
def test_every_way_of_saving_reads_like_the_clean_file(load, content):
    config = load(content)
    assert (config.name, config.entry, config.timeout) == ("café 数", "job.py:main", 600)
    assert args_of(config) == {"lr": 0.001, "note": "a\nb\n"}
    assert config.locations["timeout"].line >= 8


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-.5", -0.5),
        (".inf", math.inf),
        ("010", 10),
        ("0o10", 8),
        ("0x1F", 31),
        ("no", "no"),
        ("on", "on"),
        ("True", True),
        ("~", None),
        ("12:30", "12:30"),
        ("2024-01-31", "2024-01-31"),
        ("'5'", "5"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("a\tb", "a\tb"),
        ("'a\tb'", "a\tb"),
        ("&x\t!!str\ta \tb\t\n   c\t# d", "a \tb c"),
        ("|\t# header\n    a\tb\t\n\t\n    \tc", "a\tb\t\n\n\tc\n"),
        ("[a,\tb\tc\t]", ["a", "b\tc"]),
        (json.dumps("\N{ROCKET}"), "\N{ROCKET}"),
        ("{1: [a, 2]}", {1: ["a", 2]}),
    ],
)
def test_values_follow_yaml_1_2(load, text, value):
    read = args_of(load(f"entry: j.py:f\nargs:\n  x: {text}\n"))["x"]
    assert (read, type(read)) == (value, type(value))


def test_anchors_and_merges_give_independent_copies(load):
    args = args_of(
        load(
            "entry: j.py:f\nargs:\n  a: &a {x: 1, y: [2]}\n  b: &b {x: 5, z: 6}\n"
            "  c: *a\n  d: {y: 0, <<: [*a, *b]}\n",
            "args.c.x=9",
        )
    )
    assert args["a"] == {"x": 1, "y": [2]}
    assert args["c"] == {"x": 9, "y": [2]}
    assert args["d"] == {"x": 1, "y": 0, "z": 6}
    assert args["a"]["y"] is not args["c"]["y"]


def test_env_values_are_taken_as_written(load):
    config = load("entry: j.py\nenv: {A: 1.10, B: true, C: 007, D: ''}")
    assert config.env == {"A": "1.10", "B": "true", "C": "007", "D": ""}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5", 0.5), ("'2'", 2), ("250ms", 0.25), ("1h 30m", 5400), ("5 min", 300)],
)
def test_durations(load, text, seconds):
    assert load(f"entry: j.py\ntimeout: {text}").timeout == seconds


@pytest.mark.parametrize(
    ("rest", "line", "cause"),
    [
        ("timout: 5", 2, "unknown key 'timout'; did you mean 'timeout'?"),
        ("Args: {}", 2, "did you mean 'args'?"),
        ("zzz: 5", 2, "choose from name, entry, args"),
        ("\nentry: k.py", 3, "duplicate key 'entry' (first on line 1)"),
        ("args:\n  a: 1\n  a: 2", 4, "duplicate key 'a' (first on line 3)"),
        ("args: [1]", 2, "args must be a mapping of names to values, not a list"),
        ("args:\n  1: a", 3, "the keys of args must be names"),
        ("args: {[a]: 1}", 2, "a key cannot be a list"),
        ("name: [a]", 2, "name must be text"),
        ("device: 0", 2, "device must be text, not 0"),
        ("ranks: two", 2, "ranks must be a whole number, 1 or more, not the text 'two'"),
        ("ranks: true", 2, "not true"),
        ("ranks: 0", 2, "not 0"),
        ("timeout: soon", 2, "timeout must be a positive duration"),
        ("timeout: -1", 2, "not -1"),
        ("timeout: 0s", 2, "positive"),
        ("timeout: .nan", 2, "not .nan"),
        ("timeout: true", 2, "not true"),
        ("env:\n  A: [1]", 3, "env.A must be text"),
        ("env:\n  A=B: 1", 3, "the environment cannot hold 'A=B'"),
        ('env:\n  A: "\\0"', 3, "the environment cannot hold 'A'"),
        ("args: {a: 1\nname: x", 3, "starts on line 2"),
        ("args:\n\ta: 1", 3, "a tab cannot indent"),
        ("name:\xa0x\nranks: 1", 3, "line 2 has a no-break space"),
        ('name: "C:\\Users"', 2, "single quotes"),
        ('name: "\\U99999999"', 2, "broken YAML"),
        ("name: \x1b[31m", 2, "U+001B"),
        ("---\nentry: k.py", 2, "a second document"),
        ("args: *nothing", 2, "names no anchor"),
        ("args: &a {b: *a}", 2, "inside the value that it stands for"),
        ("args: {<<: 1}", 2, "<< merges mappings"),
        ("args: !!python/object/apply:os.getpid []", 2, "plain data only"),
        ("name: !!python/name:os.getpid ''", 2, "plain data only"),
        ("ranks: !!int x", 2, "not a valid !!int"),
        pytest.param("ranks: " + "9" * 5000, 2, "digits", id="huge number"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_cause(load, tmp_path, rest, line, cause):
    with pytest.raises(ConfigError) as raised:
        load(f"entry: j.py\n{rest}\n")
    assert str(raised.value).startswith(f"{tmp_path / 'train.yaml'}:{line}: ")
    assert cause in raised.value.cause


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: 'entry' is missing"),
        ("name: x\nentry:\n", ":2: 'entry' is missing"),
        ("- a", ":1: a config is a mapping"),
        ("```yaml\nentry: j.py\n```", ":1: .*Markdown fence"),
        (b"entry: j.py\nname: caf\xe9\n", ":2: this is not UTF-8 text"),
    ],
)
def test_files_that_are_no_config(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_unreadable_paths(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: cannot read the config: No such file"):
        load_config(tmp_path / "gone.yaml")
    with pytest.raises(ConfigError, match="this is a folder"):
        load_config(tmp_path)


def alias_levels(count, template):
    return "  a0: &a0 x\n" + "".join(
        f"  a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("#" * 2**20, "larger than 1 MiB"),
        ("  a:\t" + "[" * 500_000, "nested more than 64 deep"),
        ("  a:\n    " + "- " * 100_000, "nested more than 64 deep"),
        ("  a: " + "[" * 63 + "]" * 63, "nested more than 64 deep"),
        (alias_levels(70, "[@]"), "nested more than 64 deep"),
        (alias_levels(30, "[@, @, @, @, @, @, @, @, @]"), "expand the config past 1 MiB"),
        (f"  a: &a {'x' * 10_000}\n  b: [{'*a, ' * 110}]", "expand the config past 1 MiB"),
    ],
    ids=range(7),
)
def test_oversized_configs_are_refused(load, args, cause):
    with pytest.raises(ConfigError, match=cause):
        load(f"entry: j.py:f\nargs:\n{args}\n")


def test_the_deepest_allowed_config_loads(load):
    nested = "[" * 62 + "]" * 62
    assert args_of(load(f"entry: j.py:f\nargs:\n  a: {nested}"))["a"] == json.loads(nested)


def test_overrides(load):
    config = load(
        "entry: j.py:f\nargs: {lr: 1, keep: 2, weights: {0: 1}}\ntimeout: 1\nranks: 3",
        "args.lr=5",
        "args.lr=1e-3",
        "args.new.deep=[1, no]",
        "args.title=run #2: a=b",
        "args.quoted='7'",
        "args.empty=",
        "args.weights.0=4",
        "env.A=1",
        "timeout=null",
        ranks=1,
    )
    assert args_of(config) == {
        "lr": 0.001,
        "keep": 2,
        "weights": {0: 4},
        "new": {"deep": [1, "no"]},
        "title": "run #2: a=b",
        "quoted": "7",
        "empty": "",
    }
    assert (config.env, config.timeout, config.ranks) == ({"A": "1"}, None, 1)


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("args.lr", "expected KEY=VALUE"),
        ("args..lr=1", "expected KEY=VALUE"),
        ("arg.lr=1", "did you mean 'args'?"),
        ("lr=1", "did you mean 'args.lr'?"),
        ("entry.x=1", "entry is the text 'j.py:f', which has no keys"),
        ("ranks=many", "ranks must be a whole number"),
        ("args.x=[1,", "broken YAML"),
    ],
)
def test_a_bad_override_is_blamed_rather_than_the_file(load, assignment, cause):
    with pytest.raises(ConfigError) as raised:
        load("entry: j.py:f\nargs: {lr: 2}", assignment)
    assert str(raised.value.location) == f"--set {assignment}"
    assert cause in raised.value.cause
