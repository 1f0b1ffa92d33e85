"""Seeing inside a running process: its control socket, the clients of that, and traces.

In the job, `service` opens the socket of `server`, whose `answers` come from `snapshots`, `stalls`
and `resetting`. In the second terminal, `survey` and `remote_reset` ask through `client` and add
what `procfs` knows. That side needs neither the runtime nor NumPy, so nothing is imported here.
"""
