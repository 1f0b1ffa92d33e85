"""Jobs of several processes.

    aioflow run (`supervisor`) -> mpiexec -> a `keeper` for each rank -> the `rank`

mpiexec places the processes and gives them an MPI world. All that a rank has to say comes back
through its keeper, on mpiexec's stdout. Under someone else's mpiexec or srun, each `aioflow run`
supervises the keeper of its own rank.
"""
