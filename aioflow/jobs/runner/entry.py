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

from aioflow.jobs.config.arguments import bind_arguments
from aioflow.jobs.config.errors import ConfigError, Location, suggest
from aioflow.jobs.config.schema import JobConfig
from aioflow.runtime import type_name

__all__ = ["import_in_child", "load_entry"]

_FORMS = "file.py:function, package.module:function or script.py"
_FALLBACK_MODULE = "aioflow.jobs.job_file"  # for a file whose own name cannot be imported
_FILE_VARIABLE = "_AIOFLOW_JOB_FILE"  # tells child processes which file that module is


def load_entry(config: JobConfig) -> Callable[[], object]:
    """Import the job's module and check its arguments.

    A wrong entry raises `ConfigError`. What the module itself raises passes through.
    """
    location = config.locations["entry"]
    folder = config.path.absolute().parent
    target, colon, attribute = (part.strip() for part in config.entry.rpartition(":"))
    if not colon or attribute.endswith(".py"):
        script = _find_file(folder, config.entry, location)
        if config.args:
            cause = f"a script takes no args; name a function, as in {config.entry}:main"
            raise ConfigError(config.locations["args"], cause)
        return functools.partial(_run_script, script)

    is_file = target.endswith(".py") or "/" in target or "\\" in target
    if not _is_dotted_name(attribute) or not (is_file or _is_dotted_name(target)):
        raise ConfigError(location, f"entry must be {_FORMS}, not {config.entry!r}")
    sys.argv = [target]  # aioflow's own options would confuse a job that parses them
    if is_file:
        module = _import_file(_find_file(folder, target, location))
    else:
        module = _import_module(folder, target, location)
    function = _find_function(module, target, attribute, location)
    args_location = config.locations.get("args", location)
    keywords = bind_arguments(function, f"{attribute}()", config.args, args_location)
    return functools.partial(function, **keywords)


def import_in_child() -> None:
    """Load the file that the parent process loaded as `_FALLBACK_MODULE`, if there is one."""
    if path := os.environ.get(_FILE_VARIABLE):
        _execute(Path(path), _FALLBACK_MODULE, importable=True)


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _find_file(folder: Path, name: str, location: Location) -> Path:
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
    raise ConfigError(location, f"no such file: {path}{hint}")


def _execute(path: Path, name: str, *, importable: bool, alias: str | None = None) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = ModuleType(name)
    module.__file__, module.__loader__ = str(path), loader
    if importable:
        module.__spec__ = importlib.util.spec_from_file_location(name, path, loader=loader)
    sys.modules[name] = module  # pickle and dataclasses look it up
    if alias is not None:
        sys.modules[alias] = module
    # Never from cached bytecode, which misses a same-size edit made within the second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _run_script(path: Path) -> None:
    sys.argv = [str(path)]
    _add_folder(path)
    # multiprocessing's spawned children call the main script `__mp_main__` in their pickles.
    _execute(path, "__main__", importable=False, alias="__mp_main__")


def _import_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    taken = _is_taken(name)
    _add_folder(path)
    hidden_by_package = (path.parent / name / "__init__.py").exists()
    if path.name == f"{name}.py" and not taken and not hidden_by_package:
        return _execute(path, name, importable=True)
    os.environ[_FILE_VARIABLE] = str(path)
    # Pickles written by version 0.1.0 know the module by this alias.
    alias = f"_aioflow_job_{name}" if taken else name
    return _execute(path, _FALLBACK_MODULE, importable=True, alias=alias)


def _is_taken(name: str) -> bool:
    return name in sys.modules or name in sys.stdlib_module_names


def _add_folder(path: Path) -> None:
    """Put its folder first on `sys.path`, unless `random.py` would then hide the real `random`."""
    folder, position = str(path.parent), 0
    if _is_taken(path.stem):
        for index, other in enumerate(sys.path):
            if other != folder and importlib.machinery.PathFinder.find_spec(path.stem, [other]):
                position = index + 1
                break
    sys.path.insert(position, folder)


def _import_module(folder: Path, name: str, location: Location) -> ModuleType:
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        cause = f"no module named {error.name!r} is installed or lies in {folder}"
        raise ConfigError(location, cause) from None


def _find_function(
    module: ModuleType, target: str, attribute: str, location: Location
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
            raise ConfigError(location, cause)
        found = getattr(found, name)
    if not callable(found):
        raise ConfigError(location, f"{attribute} is not a function but {type_name(found)}")
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise ConfigError(location, f"{attribute}() yields, so a call runs nothing; make it return")
    return found
