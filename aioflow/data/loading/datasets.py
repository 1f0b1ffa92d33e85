"""Tells the kinds of dataset apart."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping, Sized
from typing import Any

from aioflow.data.sources import Source
from aioflow.runtime import type_name


class Dataset(Source):
    """A source that may have indices instead, or a state of its own."""

    def __init__(self, given: Any, *, as_iterable: bool = False) -> None:
        _refuse_mistakes(given)
        super().__init__(given)
        self.indexable = _is_indexable(given) and not as_iterable
        self.has_async_getitem = self.indexable and _has_async_getitem(given)
        self.has_state = hasattr(given, "state_dict") and hasattr(given, "load_state_dict")
        if not (self.indexable or self.is_iterable):
            raise TypeError(
                "Loader: a dataset has __len__ and __getitem__, is an iterable or an async "
                f"iterable, or is a generator function; got {type_name(given)}"
            )

    def length(self) -> int:
        if not isinstance(self.given, Sized):
            raise TypeError(f"Loader: {self.name} has no length, so its loader has none")
        return len(self.given)


def has_getitems(dataset: Any) -> bool:
    """Whether `__getitems__` is worth calling, and gives what `__getitem__` would."""
    for kind in type(dataset).__mro__:
        if (method := vars(kind).get("__getitems__")) is not None:
            # Torch's subset has one even if all that it can do is to loop.
            if kind is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
                return has_getitems(dataset.dataset)
            return not inspect.iscoroutinefunction(method)
        if "__getitem__" in vars(kind):
            break
    return False


def _has_async_getitem(dataset: Any) -> bool:
    """Torch's `Subset` and `ConcatDataset` pass on the coroutines of what they wrap."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and type(dataset) is torch_data.Subset:
        return _has_async_getitem(dataset.dataset)
    if torch_data and type(dataset) is torch_data.ConcatDataset:
        return all(map(_has_async_getitem, dataset.datasets))
    return inspect.iscoroutinefunction(getattr(dataset, "__getitem__", None))


def _is_indexable(given: Any) -> bool:
    # Torch's iterable datasets inherit a `__getitem__` that only raises.
    if isinstance(given, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        return False
    return isinstance(given, Sized) and hasattr(type(given), "__getitem__")


def _refuse_mistakes(given: Any) -> None:
    if isinstance(given, (str, bytes, os.PathLike)):
        raise TypeError(
            "Loader: the dataset is a path or text; pass a list of files, with a `transform` that "
            "reads one"
        )
    if isinstance(given, type):
        raise TypeError(f"Loader: {given.__name__} is a class; pass an instance of it")
    if isinstance(given, Mapping) and given and 0 not in given:
        raise TypeError(
            "Loader: a mapping is a dataset only if its keys are 0, 1, 2 and so on; for columns, "
            "pass range(n) with a `transform` that picks a row"
        )
