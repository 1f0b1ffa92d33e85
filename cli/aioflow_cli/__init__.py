"""The `aioflow` command: `commands` parses options and `views` prints. The logic is in `aioflow`.

Commands import what they need when they run, so that `--help` and the light ones start quickly.
"""

__all__ = ["main"]


def main() -> None:
    from aioflow_cli.app import app

    app(prog_name="aioflow")
