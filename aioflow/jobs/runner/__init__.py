"""Runs a job in this process: imports its code, stops it when told to, reports its outcome."""
