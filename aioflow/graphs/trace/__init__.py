"""Records a function's ops, and detects when the record is out of date.

`recorder` runs the function on placeholders and logs its ops, which `ir_builder` later turns into
nodes. `sources` finds the other values that the function reads, and `guards` watches them.
"""
