"""The compiler's passes, in order: `simplify`, `fusion`, `partition`, `lowering`.

They leave whatever depends on the device to a `backend.Backend`.
"""
