"""Describes every public name, signature, option and flag.

After a release: `python tests/public_surface.py > tests/released_surface.txt`.
"""

import dataclasses
import inspect
import json

import typer.main

import aioflow as af
import aioflow.testing
import aioflow.torch
from aioflow.tensor.interop import torch_hints
from aioflow_cli.app import app


def surface():
    """By name, a list of (parameter, kind, default), or None for what cannot be called."""
    found = {}
    for name, module in [("af", af), ("af.testing", aioflow.testing), ("af.torch", aioflow.torch)]:
        found.update(_module(name, module))
    for field in dataclasses.fields(af.session().options):
        found[f"option {field.name}"] = None
    for field in dataclasses.fields(af.session().stats()):
        found[f"stats {field.name}"] = None
    found.update(_command("aioflow", typer.main.get_command(app)))
    return found


def _module(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from _module(f"{prefix}.{name}", value)
            continue
        yield f"{prefix}.{name}", _parameters(value)
        if value is af.Resource:  # the members that it inherits are the scheduler's
            continue
        if inspect.isclass(value) and _is_ours(value) and name == value.__name__:
            for owner in filter(_is_ours, value.__mro__):
                for member in vars(owner):
                    if not member.startswith("_") and not _is_hint(vars(owner)[member]):
                        yield f"{prefix}.{name}.{member}", _of_method(getattr(value, member))


def _is_hint(member):
    return isinstance(member, torch_hints.MissingMethod)


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("aioflow")


def _of_method(value):
    """Nobody passes the instance by name."""
    parameters = _parameters(value)
    if parameters and inspect.isfunction(value):
        parameters[0][:2] = "self", "POSITIONAL_ONLY"
    return parameters


def _parameters(value):
    # Users are given these, and never make them.
    given = value is af.Tensor or value is af.Instruction or value is af.Graph
    if given or not (callable(value) and _is_ours(value)):
        return None
    if inspect.isclass(value) and issubclass(value, BaseException):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [[each.name, each.kind.name, _default(each.default)] for each in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."


def _command(path, command):
    yield path, None
    for parameter in command.params:
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            if flag.startswith("-"):
                yield f"{path} {flag}", None
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


if __name__ == "__main__":
    for entry in sorted(surface().items()):
        print(json.dumps(entry))
