"""A program written against a release keeps working: nothing that it could call has changed."""

import json
from pathlib import Path

import pytest

from tests.public_surface import surface

RELEASED = Path(__file__).with_name("released_surface.txt")


def breaks(old, new):
    """How some call that fits the `old` parameters would not fit the `new`, or mean another."""
    by_name = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    kept = set()
    for at, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [each[1] for each in new]:
                yield f"no longer takes *{name}"
            continue
        if kind == "POSITIONAL_ONLY" and at < len(new):
            name = new[at][0]
        if name not in by_name:
            yield f"lost {name}"
            continue
        kept.add(name)
        new_at, new_kind, new_default = by_name[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (
            "POSITIONAL" in kind and new_at != at
        ):
            yield f"moved {name}"
        if default not in (None, new_default):
            yield f"changed the default of {name}"
    for name, kind, default in new:
        if name not in kept and default is None and not kind.startswith("VAR"):
            yield f"needs {name}"


def test_all_that_was_released_is_still_there():
    now, problems = surface(), []
    for name, old in map(json.loads, RELEASED.read_text().splitlines()):
        if name not in now or (old is not None and now[name] is None):
            problems.append(f"{name} is gone")
        elif old is not None:
            problems += [f"{name} {problem}" for problem in breaks(old, now[name])]
    assert problems == []


X, AXIS = ["x", "POSITIONAL_OR_KEYWORD", None], ["axis", "POSITIONAL_OR_KEYWORD", "0"]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([X, AXIS, ["out", "KEYWORD_ONLY", "None"]], []),
        ([X], ["lost axis"]),
        ([X, ["axis", "KEYWORD_ONLY", "1"]], ["moved axis", "changed the default of axis"]),
        ([X, AXIS, ["out", "KEYWORD_ONLY", None]], ["needs out"]),
    ],
)
def test_what_counts_as_a_break(new, expected):
    assert list(breaks([X, AXIS], new)) == expected
