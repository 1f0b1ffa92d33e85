"""Turns a fused region into the source of one kernel.

`formulas` says what each op does to one element, as `expressions`. `loop_nest` collects the nodes
that one nest of loops can compute, and `generator` chooses the nests. `cuda` and `llvm` write a
nest out as CUDA C or as LLVM IR.
"""
