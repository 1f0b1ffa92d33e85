"""The side of the command line: `rpc` asks sessions, and the other modules make the reports."""
