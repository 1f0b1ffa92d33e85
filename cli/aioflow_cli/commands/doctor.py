from typing import Annotated

import typer

from aioflow_cli.commands.options import AsJson, check_seconds

__all__ = ["doctor"]


def doctor(
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long CUDA and MPI may take to load.")
    ] = 30.0,
    as_json: AsJson = False,
) -> None:
    """Report versions, devices, MPI and whether the core is compiled.

    Exits 1 if something is broken, and 0 if a GPU or MPI is merely absent.

    \b
    JSON fields:
      ok, problems  whether nothing is broken; a sentence for each thing that is
      platform      the operating system
      versions      by name; null for what is not installed
      core          "compiled", or "interpreted: " and why; null if the CPU failed
      devices       those that computed: device, name, total, pci_bus_id
      cuda_problem  why no GPU can be used, and the fix
      mpi           library, mpiexec (its path), problem
      runtime_dir   the folder of the control sockets
    """
    check_seconds("--timeout", timeout, 1, 3600)
    from aioflow.monitor.doctor.report import examine
    from aioflow_cli.views import plain
    from aioflow_cli.views.monitor.doctor import show

    report = examine(timeout)
    if as_json:
        plain.print_json(report)
    else:
        show(report)
    raise typer.Exit(0 if report["ok"] else 1)
