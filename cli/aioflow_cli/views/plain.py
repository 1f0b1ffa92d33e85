"""JSON and one-line messages, which need not wait for rich to load."""

import json
import sys
from typing import Any

import typer

from aioflow.jobs.text import printable

__all__ = ["NO_SESSION", "failure", "note", "print_json", "warn"]

NO_SESSION = "No aioflow session is running."


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, allow_nan=False))


def note(message: str) -> None:
    print(printable(message, one_line=True), file=sys.stderr)


def warn(message: str | None) -> None:
    if message is not None:
        note(f"warning: {message}")


def failure(message: str, code: int, *, as_json: bool = False) -> typer.Exit:
    """Report it, and return the exception that ends the command."""
    note(f"error: {message}")
    if as_json:
        print_json({"sessions": [], "error": message})
    return typer.Exit(code)
