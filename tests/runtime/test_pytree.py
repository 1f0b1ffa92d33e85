"""The one walker of nested containers."""

import collections
import dataclasses
from functools import partial

import numpy as np
import pytest

from aioflow.runtime import tree_constants, tree_flatten, tree_map, tree_unflatten

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    leaf: bytes
    scale: float


def nested(leaf):
    groups = collections.defaultdict(list, a=[leaf, None])
    return {"pair": Pair(leaf, 1), "groups": groups, "frozen": Frozen(leaf, 0.5)}


def structure(value):
    return tree_flatten(value, [], (bytes,))


def test_a_structure_is_rebuilt_around_other_leaves():
    leaves = []
    tree = tree_flatten([nested(b"a"), partial(max, b"b", key=b"c")], leaves, (bytes,))
    assert leaves == [b"a"] * 3 + [b"b", b"c"] and tree_constants(tree) == [1, None, 0.5, max]
    built, call = tree_unflatten(tree, (each.upper() for each in leaves))
    assert built == nested(b"A") and structure(built) == structure(nested(b"z"))
    assert (call.func, call.args, call.keywords) == (max, (b"B",), {"key": b"C"})


@pytest.mark.parametrize(
    "values",
    [
        (0, 0.0, -0.0, False, np.float32(0), np.float32(-0.0), 0j, np.nan, np.float32("nan")),
        ([1, 2], (1, 2), Pair(1, 2), {0: 1, 1: 2}, {1: 2, 0: 1}, {False: 1, True: 2}),
    ],
)
def test_structures_are_equal_only_if_a_function_could_not_tell_them_apart(values):
    assert len({structure(each) for each in values * 2}) == len(values)


def test_mapping_copies_only_containers_that_hold_a_leaf_and_survives_cycles():
    untouched = [[1]]
    untouched.append(untouched)
    value = collections.OrderedDict(changed=Pair(b"a", 2), untouched=untouched)
    mapped = tree_map(bytes.upper, value, (bytes,))
    assert type(mapped) is collections.OrderedDict and mapped["untouched"] is untouched
    assert (mapped["changed"].left, value["changed"].left) == (b"A", b"a")
