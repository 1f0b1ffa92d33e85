"""Calling a node's function and catching how it ends. Runs on its stream."""

from __future__ import annotations

from typing import Any

from aioflow.runtime.context import entered_scope
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import Node
from aioflow.runtime.core.ownership import surrounding
from aioflow.runtime.session_state import scheduler


def call(node: Node) -> Any:
    """The function's result, or a `Failure`. It is not called if something it reads is spoilt."""
    function, args, context = node.function, node.args, node.context
    node.drop_call()
    if context is None:  # exit gave up on it just after its thread had taken it
        return node.failure
    if (spoilt := spoilt_input(node)) is not None:
        # A graph's function has a variant that still runs, and spoils only the affected writes.
        function = getattr(function, "with_spoilt_inputs", None)
        if function is None or _failed_write_before(node) is not None:
            return spoilt.passed_to(node)
    elif function is None:  # it was fused into another op
        return None
    try:
        return context.run(function, *args)
    except BaseException as error:
        return failed(node, error)


def spoilt_input(node: Node) -> Failure | None:
    """What keeps `node` from running. If nothing does, what it overwrites is healed."""
    for record in node.reads:
        if record.failure is not None:
            return record.failure
        if record.failed_writes and (failure := _failed_write_before(node)) is not None:
            return failure
    for source in node.inputs:
        if source.failure is not None:
            return source.failure
    for record in node.writes:
        record.failure = None
    return None


def _failed_write_before(node: Node) -> Failure | None:
    """The failure of a persistent write that `node` relies on: one issued in a scope around
    `node`, and not yet seen to fail when `node` was issued."""
    innermost = node.owner
    if innermost is None and node.context is not None:  # a fetch belongs to no scope
        innermost = node.context.get(entered_scope)
    scopes = surrounding(innermost)
    for record in node.reads:
        if record.failed_writes:
            # Drop stale entries. When a writer starts, no earlier reader can still need them.
            last = record in node.writes and node.nest is None
            entries = record.failed_writes = [
                (owner, failure)
                for owner, failure in record.failed_writes
                if not owner.closed and (failure.was_unknown_to(node) or not last)
            ]
            for owner, failure in entries:
                if owner in scopes and failure.was_unknown_to(node):
                    return failure
    return None


def failed(node: Node, error: Any) -> Failure:
    """The failure of a running node that raised `error`, or with None was cancelled."""
    launcher = node.queue.launcher
    if launcher is not None and error is not None:
        fault: Failure | None = launcher.explain(node, error)
        if fault is not None:
            return fault
    failure = Failure(scheduler, node, error)
    return failure if failure.is_cancellation and node.cancelling else failure.report()
