"""What a session is called, and its rank."""

import os
import sys

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "RANK", "SLURM_PROCID")

_job_name: str | None = None


def set_name(name: str) -> None:
    global _job_name
    _job_name = name


def name() -> str:
    """The job's name, or else that of the module or script that Python was started with."""
    if _job_name is not None:
        return _job_name
    if spec := getattr(sys.modules.get("__main__"), "__spec__", None):
        return str(spec.name).removesuffix(".__main__")
    script = os.path.basename(str(sys.argv[0])) if sys.argv else ""
    return "python" if script in ("", "-", "-c") else script


def rank() -> int:
    """From the launcher's variables, since asking MPI would initialise it."""
    values = (os.environ.get(variable, "") for variable in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)
