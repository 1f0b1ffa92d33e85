"""What every op goes through.

One `a + b`: the operator in `tensor` names a row of `table`. `dispatch` looks up the `op`'s plan
for these operands, then runs it in the caller or issues it. `kernels` fills the result's buffer
(`storage`), with `fusion` for large queued expressions, and `fetch` hands the value back.
"""
