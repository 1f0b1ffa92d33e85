"""The name of a job's module, when its file cannot be imported by its own: `train.v2.py`.

A spawned child imports this to unpickle the job's functions, and gets that module in its place.
"""

from aioflow.jobs.runner import entry

entry.import_in_child()
