import functools
from pathlib import Path
from typing import Any, Literal, Optional

import pytest

from aioflow.jobs.config.arguments import bind_arguments
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.yaml_tree import parse


def fit(function, text):
    return bind_arguments(function, "main()", parse(text, "c.yaml").value, Location("c.yaml", 99))


def taking(annotation):
    def main(x): ...

    main.__annotations__["x"] = annotation
    return main


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (int, "1e6", 1_000_000),
        (float, "2", 2),
        (str, "1.10", "1.10"),
        (Path, "a/b", Path("a/b")),
        (Path, "~/b", Path.home() / "b"),
        ("Path | None", "2024", Path("2024")),
        (Optional[int], "null", None),  # noqa: UP045
        (str | int, "3", 3),
        (Literal["1", "b"], "1", "1"),
        (list[Path], "[a]", [Path("a")]),
        (dict[str, int], "{a: 1.0}", {"a": 1}),
        (tuple[int, int], "[1, 2]", [1, 2]),
        (Any, "[1]", [1]),
        ("OnlyForTypeCheckers", "1", 1),
    ],
)
def test_values_arrive_as_annotated(annotation, text, value):
    assert repr(fit(taking(annotation), f"x: {text}")) == repr({"x": value})


@pytest.mark.parametrize(
    ("annotation", "text", "cause"),
    [
        (int, "many", "args.x must be a whole number, not the text 'many'"),
        ("int", "1.5", "args.x must be a whole number, not 1.5"),
        (int, "true", "args.x must be a whole number, not true"),
        (float, "0,5", "args.x must be a number, not the text '0,5'"),
        (bool, "no", "args.x must be true or false, not the text 'no'"),
        (str, "", "args.x must be text, not an empty value"),
        (Literal["a"] | None, "b", "args.x must be 'a' or null, not the text 'b'"),
        (list[int], "[1, a]", "args.x[1] must be a whole number, not the text 'a'"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(annotation, text, cause):
    with pytest.raises(ConfigError) as raised:
        fit(taking(annotation), f"\nx: {text}")
    assert str(raised.value) == f"c.yaml:2: {cause}"


def test_names_must_fit():
    def main(epochs, *, lr=0.1): ...

    with pytest.raises(ConfigError, match=r":2: main\(\) takes no argument 'epoch'.*'epochs'\?"):
        fit(main, "lr: 1\nepoch: 2")
    with pytest.raises(ConfigError, match=r":99: main\(\) needs 'epochs' under args"):
        fit(main, "lr: 1")
    with pytest.raises(ConfigError, match="by position only"):
        fit(lambda x, /: x, "x: 1")
    assert fit(lambda **anything: None, "a b: 1") == {"a b": 1}


def test_decorators_are_seen_through_unless_they_change_the_signature():
    def main(model, steps: int): ...

    passing_on = functools.wraps(main)(lambda *args, **kwargs: None)
    with pytest.raises(ConfigError, match="needs 'model'"):
        fit(passing_on, "steps: 1")
    supplying_model = functools.wraps(main)(lambda steps: None)
    assert fit(supplying_model, "steps: 1") == {"steps": 1}
