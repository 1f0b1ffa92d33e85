"""Instructions, dependencies, streams, scopes and the session. Knows no arrays.

One instruction's path: `submit` builds it, `scheduler` orders it, a `lane` queues it, a `worker`
runs it and `waiting` wakes whoever asked for it. All of them share the state in `ledger`.
"""
