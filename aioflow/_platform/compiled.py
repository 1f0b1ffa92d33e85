"""Chooses between the compiled core and its source, for all of its modules at once.

Python prefers a binary to the source beside it, however old the binary is. So ours lie in a folder
of their own, with the checksums of the files that they were built from, and this finder offers
them only while those still match.
"""

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

PACKAGE = os.path.dirname(os.path.dirname(__file__))
_BINARIES = os.path.join(PACKAGE, "_compiled")
_SUFFIX = EXTENSION_SUFFIXES[0]  # names the version of Python, so several can share a checkout
_MANIFEST = os.path.join(_BINARIES, f"sources{_SUFFIX}.txt")


class _Finder:
    def __init__(self, modules: list[str]) -> None:
        self._modules = frozenset(modules)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        binary = os.path.join(_BINARIES, name + _SUFFIX)
        spec = ModuleSpec(name, ExtensionFileLoader(name, binary), origin=binary)
        spec.has_location = True
        return spec


def core_status() -> str:
    """Which is in use and, if it is the source, why."""
    return "compiled" if COMPILED else f"interpreted: {_why_not}"


def _checksum(module: str) -> str:
    with open(os.path.join(PACKAGE, *module.split(".")[1:]) + ".py", "rb") as source:
        return str(zlib.crc32(source.read()))


def _use_binaries() -> str | None:
    """Install the finder, or return why not."""
    if os.environ.get("AIOFLOW_PURE", "").strip().lower() in ("1", "true", "yes", "on"):
        return "AIOFLOW_PURE is set"
    try:
        with open(_MANIFEST, encoding="ascii") as manifest:
            built_from = dict(line.split() for line in manifest)
    except FileNotFoundError:
        return "it was not built for this Python; install aioflow again with a C compiler at hand"
    for module, checksum in built_from.items():
        try:
            changed = _checksum(module) != checksum
        except FileNotFoundError:
            changed = True
        if changed:
            return f"{module} has changed since it was built; run tools/make-venv or install again"
    sys.meta_path.insert(0, _Finder(list(built_from)))
    return None


def _require_gil() -> None:
    """Caches and counters are shared without locks, one container operation at a time."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise ImportError(
            "aioflow needs the GIL, which is off in this free-threaded Python; "
            "run it with PYTHON_GIL=1, or use a standard build"
        )


_require_gil()
_why_not = _use_binaries()
COMPILED = _why_not is None
