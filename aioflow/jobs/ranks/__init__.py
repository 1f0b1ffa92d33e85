"""Jobs of several processes.

    aioflow run (`supervisor`) -> mpiexec -> a `reaper` for each rank -> the `rank`

mpiexec places the processes and gives them an MPI world. All that a rank has to say comes back
through its reaper, on mpiexec's stdout. Under someone else's mpiexec or srun, each `aioflow run`
supervises the reaper of its own rank.
"""
