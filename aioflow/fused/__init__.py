"""Ops that would be many, as one."""
