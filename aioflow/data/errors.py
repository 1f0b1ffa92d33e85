"""What can go wrong in a loader, apart from the dataset's own exceptions."""

from aioflow.runtime import AioflowError


class WorkerError(AioflowError, RuntimeError):
    """A worker process died or could not start, or something could not be sent to or from it."""


class Interrupted(BaseException):
    """A worker was told to stop. What it had claimed is left for the next."""
