"""What `aioflow doctor` prints."""

from rich.table import Column, Table
from rich.text import Text

from aioflow.jobs.text import printable
from aioflow_cli.views.monitor.cells import Record, output, size

__all__ = ["show"]


def show(report: Record) -> None:
    mpi = report["mpi"]
    rows = [("platform", report["platform"])]
    rows += [(name, version or "not installed") for name, version in report["versions"].items()]
    rows.append(("core", report["core"] or "unknown"))
    rows += [
        (each["device"], f"{each['name']}, {size(each['total'])}") for each in report["devices"]
    ]
    if report["cuda_problem"]:
        rows.append(("cuda", f"unavailable: {report['cuda_problem']}"))
    rows += [
        ("MPI", mpi["library"] or f"unavailable: {mpi['problem']}"),
        ("mpiexec", mpi["mpiexec"] or "not found"),
        ("sockets", report["runtime_dir"]),
    ]
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        table.add_row(label, Text(printable(value, one_line=True)))
    console = output()
    console.print(table, "")
    for problem in report["problems"]:
        console.print(Text.assemble(("problem: ", "bold red"), printable(problem)))
    if report["ok"]:
        console.print(Text("No problems found.", "green"))
