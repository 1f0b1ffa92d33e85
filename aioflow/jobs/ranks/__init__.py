"""Jobs of several processes.

    aioflow run (`supervisor`) -> mpiexec -> a reaper for each rank -> the rank (`rank_main`)

mpiexec starts the processes and gives them an MPI world. The reaper (`aioflow._platform.reaper`)
forwards its rank's output and reports over mpiexec's stdout, where `listener` reads them.
With no MPI installed, one reaper forks the others instead. Under the user's own mpiexec, srun or
torchrun, each `aioflow run` supervises the reaper of one rank. Each start is an `attempt`.
"""
