"""Jobs of several processes.

    aioflow run (`supervisor`) -> mpiexec -> a reaper for each rank -> the rank (`rank_main`)

mpiexec starts the processes and gives them an MPI world. The reaper (`aioflow._platform.reaper`)
forwards its rank's output and reports over mpiexec's stdout, where `listener` reads them. Under the
user's own mpiexec or srun, each `aioflow run` supervises the reaper of one rank.
"""
