"""Pickles find functions and classes by the names of their modules."""

import sys
from typing import Any


def global_name(wrapper: Any) -> str | None:
    """The name under which its module holds it, if it does."""
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None


def keep_former_module(former: str, moved: type) -> None:
    """Let pickles from version 0.1.0, which name the module `former`, find the class `moved`."""
    sys.modules[former] = sys.modules[moved.__module__]
