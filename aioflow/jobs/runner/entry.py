"""From a config's `entry` to something to call: a function with its arguments, or a script."""

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from aioflow.jobs.config.arguments import bind_arguments
from aioflow.jobs.config.errors import ConfigError, Location, suggest
from aioflow.jobs.config.schema import JobConfig
from aioflow.runtime import type_name

__all__ = ["check_script", "import_in_child", "load_entry"]

_FORMS = "file.py:function, package.module:function, script.py or -m module"
_FALLBACK_MODULE = "aioflow.jobs.job_file"  # for a file whose own name cannot be imported
_FILE_VARIABLE = "_AIOFLOW_JOB_FILE"  # tells child processes which file that module is
_OF_MAIN = {"__builtins__": builtins}  # in any other module it is a dict


def load_entry(config: JobConfig) -> Callable[[], object]:
    """Import the job's module and check its arguments.

    A wrong entry raises `ConfigError`. What the module itself raises passes through.
    """
    if config.is_script:
        return _load_script(config)
    location, folder = config.locations["entry"], config.folder
    target, _, attribute = (part.strip() for part in config.entry.rpartition(":"))
    if config.argv:
        cause = f"only a script takes argv; give {attribute}() its arguments under 'args'"
        raise ConfigError(config.locations["argv"], cause)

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


def check_script(config: JobConfig) -> None:
    """Raise `ConfigError` now, not in every rank, if the command line names no readable script."""
    if config.path is None and not config.entry.startswith("-m "):
        _find_script(config)


def import_in_child() -> None:
    """Load the file that the parent process loaded as `_FALLBACK_MODULE`, if there is one."""
    if path := os.environ.get(_FILE_VARIABLE):
        _execute(Path(path), _FALLBACK_MODULE, importable=True)


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _load_script(config: JobConfig) -> Callable[[], object]:
    is_module = config.entry.startswith("-m ")
    name = config.entry.removeprefix("-m ").strip()
    path = None if is_module else _find_script(config)
    if config.args:
        cause = f"a script takes no args; list them under 'argv', or name a function: {name}:main"
        raise ConfigError(config.locations["args"], cause)
    if path is not None:
        sys.argv = [str(path) if config.path else config.entry, *config.argv]
        _add_folder(path if config.path else path.resolve())  # `python` follows a link too
        return functools.partial(_run_script, path)
    sys.argv = ["-m", *config.argv]  # as Python has it while the packages are imported
    return functools.partial(
        _run_module, _find_main(config.folder, name, config.locations["entry"])
    )


def _find_script(config: JobConfig) -> Path:
    location = config.locations["entry"]
    if config.path is not None:
        return _find_file(config.folder, config.entry, location)
    path = config.folder / config.entry
    try:
        path.open("rb").close()
    except FileNotFoundError:
        raise ConfigError(location, f"no such file: {config.entry}{_similar_files(path)}") from None
    except OSError as error:
        raise ConfigError(location, f"cannot read {config.entry}: {error.strerror}") from None
    return path


def _find_main(folder: Path, name: str, location: Location) -> ModuleSpec:
    """The module that `python -m name` would run."""
    if name.endswith(".py") or not all(name.split(".")) or "/" in name:
        raise ConfigError(location, f"-m takes a module's name, such as pkg.train, not {name!r}")
    sys.path.insert(0, str(folder))
    with _missing_module_is_config_error(folder, name, location):
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(name=name)
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise ConfigError(location, f"{name} cannot be run: it is a package with no __main__.py")
    return spec


def _similar_files(path: Path) -> str:
    siblings = sorted(path.parent.glob("*.py")) if os.path.isdir(path.parent) else []
    return suggest(path.name, [sibling.name for sibling in siblings])


def _find_file(folder: Path, name: str, location: Location) -> Path:
    path = folder / os.path.expanduser(name.replace("\\", "/"))
    if os.path.isfile(path):
        return path
    if path.suffix != ".py":
        hint = f"; entry must be {_FORMS}"
    elif os.path.isfile(name):
        hint = "; entry is relative to the config, not to the working folder"
    else:
        hint = _similar_files(path)
    raise ConfigError(location, f"no such file: {path}{hint}")


def _execute(path: Path, name: str, *, importable: bool, alias: str | None = None) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = ModuleType(name)
    module.__file__, module.__loader__ = str(path), loader
    if importable:
        module.__spec__ = importlib.util.spec_from_file_location(name, path, loader=loader)
    else:
        vars(module).update(_OF_MAIN)
    sys.modules[name] = module  # pickle and dataclasses look it up
    if alias is not None:
        sys.modules[alias] = module
    # Never from cached bytecode, which misses a same-size edit made within the second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _run_script(path: Path) -> None:
    # multiprocessing's spawned children call the main script `__mp_main__` in their pickles.
    _execute(path, "__main__", importable=False, alias="__mp_main__")


def _run_module(spec: ModuleSpec) -> None:
    """Not `runpy`, which puts `__main__` back before the job's threads and exit handlers end."""
    module = importlib.util.module_from_spec(spec)
    module.__name__, sys.argv[0] = "__main__", str(spec.origin)
    vars(module).update(_OF_MAIN)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    exec(cast(Any, spec.loader).get_code(spec.name), vars(module))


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
    with _missing_module_is_config_error(folder, name, location):
        return importlib.import_module(name)


@contextlib.contextmanager
def _missing_module_is_config_error(folder: Path, name: str, location: Location) -> Iterator[None]:
    try:
        yield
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
