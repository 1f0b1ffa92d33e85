"""Turns a region into the source of one kernel.

`formulas` says what each op does to one element, as `values`. `nests` gathers the nodes that one
pair of loops can compute, and `cuda` and `llvm` write those loops out.
"""
