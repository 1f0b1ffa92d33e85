"""Jobs: a YAML config names some code, and `runner.run` sees it through to an `Outcome`.

`import aioflow` loads this package for `progress`, so nothing is imported here.
"""
