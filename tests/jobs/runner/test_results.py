import collections
import dataclasses
import datetime
import enum
import json
from pathlib import Path

import numpy as np
import pytest

import aioflow as af
from aioflow.jobs.runner.results import to_json


@dataclasses.dataclass
class Score:
    value: float


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, 2.5, "a", True, None), '[1, 2.5, "a", true, null]'),
        ([float("nan"), np.float32("-inf")], "[null, null]"),
        ([np.float32(0.1), np.int64(2), np.True_, np.str_("a")], '[0.1, 2, true, "a"]'),
        (np.array([[0.1, np.nan]], dtype=np.float32), "[[0.1, null]]"),
        (np.array(3), "3"),
        (np.ma.array([1, 2], mask=[False, True]), "[1, null]"),
        (np.array([1j]), '["1j"]'),
        ([Path("a/b"), datetime.date(2024, 1, 2), b"x"], '["a/b", "2024-01-02", "b\'x\'"]'),
        ({10, 9}, "[9, 10]"),
        (collections.deque([Score(1.0)]), '[{"value": 1.0}]'),
        (enum.Enum("Mode", {"FAST": "fast"}).FAST, '"fast"'),
        ({1: "a", "1": "b", (1, 2): "c"}, '{"1\'": "a", "1": "b", "(1, 2)": "c"}'),
        (len, '"<built-in function len>"'),
    ],
)
def test_results_become_strict_json(value, expected):
    assert json.dumps(to_json(value), allow_nan=False) == expected


def test_awkward_results_do_not_fail_the_job():
    circular = [1]
    circular.append(circular)
    assert to_json(circular) == [1, "..."]
    assert "Unprintable" in to_json(Unprintable())
    assert int(to_json(10**5000), 16) == 10**5000


def test_tensors_and_instructions_are_waited_for():
    assert to_json({"sum": af.sum(af.arange(4)), "i": af.submit(abs, -2)}) == {"sum": 6, "i": 2}
    with pytest.raises(ZeroDivisionError):
        to_json([af.submit(divmod, 1, 0)])
