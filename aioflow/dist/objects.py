"""Collectives on Python objects, which travel as pickles."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from aioflow.devices.interface import Array
from aioflow.dist import collectives, issuing
from aioflow.dist.call import Call
from aioflow.dist.groups import Group
from aioflow.dist.issuing import Key
from aioflow.runtime import Instruction, submit
from aioflow.tensor import Tensor, adopt


def all_gather_object(
    obj: Any, *, key: Key | None = None, group: Group | None = None
) -> Instruction[list[Any]]:
    """A list of every rank's `obj`, by rank. It is pickled before the call returns."""
    call = collectives.new_call("all_concat", group, key, alias="all_gather_object")
    return submit(_unpickle_all, _gather_pickles(call, [obj]), name=call.alias)


def broadcast_object(
    obj: Any, root: int = 0, *, key: Key | None = None, group: Group | None = None
) -> Instruction[Any]:
    """A copy of the `obj` of rank `root`. The other ranks' `obj` is ignored."""
    call = collectives.new_call("all_concat", group, key, alias="broadcast_object")
    collectives.set_root(call, root)
    own = [obj] if call.position == call.root else []
    return submit(_unpickle_one, _gather_pickles(call, own), name=call.alias)


def _gather_pickles(call: Call, objects: list[Any]) -> Tensor:
    collectives.refuse_tracing(call.alias)
    try:
        raw = bytearray().join(pickle.dumps(each, pickle.HIGHEST_PROTOCOL) for each in objects)
    except Exception as error:
        issuing.refuse(call, error)
        raise
    return collectives.run(call, adopt(np.frombuffer(raw, np.uint8)), None, True)


def _unpickle_all(joined: Array) -> list[Any]:
    file, objects = io.BytesIO(joined.data), []
    while file.tell() < joined.size:
        objects.append(pickle.load(file))
    return objects


def _unpickle_one(raw: Array) -> Any:
    return pickle.loads(raw.data)
