"""`aioflow run`: runs a job in this process, or starts its ranks and supervises them."""

from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.outcome import Outcome
from aioflow.jobs.ranks.nesting import forget_enclosing_job
from aioflow.jobs.ranks.plan import make_plan
from aioflow.jobs.ranks.supervisor import Supervisor
from aioflow.jobs.request import Request
from aioflow.jobs.runner.run import JobRun
from aioflow.jobs.view import View

__all__ = ["launch"]


def launch(request: Request, view: View) -> int:
    """Run the job that `request` describes, and return the code that the process should exit with.

    This takes over the process: its main thread, signals, environment and session. `view.finish`
    is called at most once. For a job that will not stop, that happens on another thread, and the
    process then ends without this function returning.
    """
    forget_enclosing_job()

    def supervise(config: JobConfig) -> Outcome | None:
        plan = make_plan(config, request, bars=view.draws_bars)
        return Supervisor(plan, config, request.trace, view).run() if plan else None

    return JobRun(request, view.finish, supervise=supervise).execute()
