"""The module name of a job whose file has no importable name, such as `train.v2.py`.

Pickles of the job's functions name this module. When a spawned child imports it to load them, it
replaces itself in `sys.modules` with the job's file.
"""

from aioflow.jobs.runner import entry

entry.import_in_child()
