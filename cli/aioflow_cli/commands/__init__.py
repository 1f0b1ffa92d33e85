"""One module a command. Each imports `aioflow` and its views when run, to keep --help quick."""
