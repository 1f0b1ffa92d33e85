"""Options that several commands share."""

from typing import Annotated

import typer

__all__ = ["AsJson", "Pid", "check_seconds"]

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Pid = Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this process.")]


def check_seconds(option: str, seconds: float, least: float, most: float) -> None:
    if not least <= seconds <= most:  # typer's own bounds let NaN through
        raise typer.BadParameter(f"must be from {least:g} to {most:g} seconds", param_hint=option)
