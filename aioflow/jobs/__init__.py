"""Jobs: a YAML config names some code, and `launch.launch` runs it and reports an `Outcome`.

`config` reads the config, `runner` runs the job in this process, and `ranks` starts and supervises
several such processes. Nothing is imported here, so that `af.progress` is cheap to load.
"""
