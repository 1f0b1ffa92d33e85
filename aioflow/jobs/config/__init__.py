"""Reads and checks a job's config. Nothing here runs any of the job's code."""
