"""The order of work, as a state machine with no threads, locks or I/O.

`Scheduler` is the way in. What it wants done, such as waking a thread, it leaves in its `outbox`.
`runtime/session_state.py` holds the one instance, and the lock that guards all of this folder.
"""
