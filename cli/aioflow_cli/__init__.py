"""The `aioflow` command: options in, views out. The logic lives in `aioflow`."""

__all__ = ["main"]


def main() -> None:
    from aioflow_cli.app import app

    app(prog_name="aioflow")
