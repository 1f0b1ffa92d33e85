"""From a config's `entry` to something to call: a function with its arguments, or a script."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from aioflow.jobs.arguments import fit_arguments
from aioflow.jobs.config import JobConfig
from aioflow.jobs.errors import ConfigError, Place, suggest

__all__ = ["load_entry"]

_FORMS = "file.py:function, package.module:function or script.py"


def load_entry(config: JobConfig) -> Callable[[], object]:
    """Import the job's module and check its arguments.

    A wrong entry raises `ConfigError`. What the module itself raises passes through.
    """
    place = config.places["entry"]
    folder = config.path.absolute().parent
    target, colon, attribute = (part.strip() for part in config.entry.rpartition(":"))
    if not colon or attribute.endswith(".py"):
        script = _find_file(folder, config.entry, place)
        if config.args:
            cause = f"a script takes no args; name a function, as in {config.entry}:main"
            raise ConfigError(config.places["args"], cause)
        return functools.partial(_run_script, script)

    is_file = target.endswith(".py") or "/" in target or "\\" in target
    if not _is_dotted_name(attribute) or not (is_file or _is_dotted_name(target)):
        raise ConfigError(place, f"entry must be {_FORMS}, not {config.entry!r}")
    sys.argv = [target]  # aioflow's own options would confuse a job that parses them
    if is_file:
        module = _import_file(_find_file(folder, target, place))
    else:
        module = _import_module(folder, target, place)
    function = _find_function(module, target, attribute, place)
    args_place = config.places.get("args", place)
    keywords = fit_arguments(function, f"{attribute}()", config.args, args_place)
    return functools.partial(function, **keywords)


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _find_file(folder: Path, name: str, place: Place) -> Path:
    path = folder / os.path.expanduser(name.replace("\\", "/"))
    if os.path.isfile(path):
        return path
    if path.suffix != ".py":
        hint = f"; entry must be {_FORMS}"
    elif os.path.isfile(name):
        hint = "; entry is relative to the config, not to the working folder"
    else:
        siblings = sorted(path.parent.glob("*.py")) if os.path.isdir(path.parent) else []
        hint = suggest(path.name, [sibling.name for sibling in siblings])
    raise ConfigError(place, f"no such file: {path}{hint}")


def _execute(path: Path, name: str, *, importable: bool) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = ModuleType(name)
    module.__file__, module.__loader__ = str(path), loader
    if importable:
        module.__spec__ = importlib.util.spec_from_file_location(name, path, loader=loader)
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module  # pickle and dataclasses look it up
    if name == "__main__":
        sys.modules["__mp_main__"] = module  # what spawned children call it in their pickles
    # Never from cached bytecode, which misses a same-size edit made within the second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _run_script(path: Path) -> None:
    sys.argv = [str(path)]
    _execute(path, "__main__", importable=False)


def _import_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"_aioflow_job_{name}"  # a job in random.py must not replace the real one
    return _execute(path, name, importable=True)


def _import_module(folder: Path, name: str, place: Place) -> ModuleType:
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        cause = f"no module named {error.name!r} is installed or lies in {folder}"
        raise ConfigError(place, cause) from None


def _find_function(
    module: ModuleType, target: str, attribute: str, place: Place
) -> Callable[..., object]:
    found: object = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            functions = [
                candidate
                for candidate, value in getattr(found, "__dict__", {}).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            cause = f"{target} has no function {attribute!r}{suggest(name, functions)}"
            raise ConfigError(place, cause)
        found = getattr(found, name)
    if not callable(found):
        raise ConfigError(place, f"{attribute} is not a function but {type(found).__name__}")
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise ConfigError(place, f"{attribute}() yields, so a call runs nothing; make it return")
    return found
