"""Lets an object that a decorator made of a function be pickled by name, as the function was."""

import sys
from typing import Any


def global_name(wrapper: Any) -> str | None:
    """The name under which its module holds it, if it does."""
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
