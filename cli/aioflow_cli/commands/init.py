import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

__all__ = ["init"]


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to write; made if missing.")
    ] = Path(),
) -> None:
    """Write a config and a small job to start from. Never overwrites."""
    from aioflow.jobs.outcome import EXIT_INVALID
    from aioflow.jobs.scaffold import write_starter
    from aioflow_cli.views.console import print_error, print_text

    try:
        config, job = write_starter(folder)
    except OSError as error:
        cause = "already exists" if isinstance(error, FileExistsError) else error.strerror
        print_error(f"{error.filename or folder}: {cause}; nothing was written")
        raise typer.Exit(EXIT_INVALID) from None
    command = f"aioflow run {shlex.quote(str(config))}"
    print_text(f"Wrote {config} and {job}. Run them with:\n  {command}", sys.stdout)
