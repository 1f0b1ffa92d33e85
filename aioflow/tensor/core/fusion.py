"""Finds an expression of large elementwise CPU ops in the queue, to run it as one.

The first op to start computes the last one's result. The others keep their place in the order and
then find nothing left to do, so neither dependencies nor cancellation know of this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from aioflow.devices import CPU
from aioflow.devices.interface import Array
from aioflow.runtime import READY, WAITING, Node, absorb, current_node
from aioflow.tensor.core.blockwise import Blockwise, direct_call
from aioflow.tensor.core.op import Plan
from aioflow.tensor.core.storage import Buffer, Scalar, Source

FUSED_ELEMENTS = 1 << 19  # smaller operands stay in the cache anyway
_MOST_STEPS = 24
_DEEPEST_BRANCH = 6


class Step(NamedTuple):
    node: Node
    context: Context
    plan: Plan
    result: Buffer
    sources: Sequence[Source]
    params: dict[str, Any]


def run_expression(kernel: object, *arguments: Any) -> bool:
    """Given the running op's `kernel` and its arguments; False if it has to run by itself."""
    running = current_node()
    if running is None or running.successors is None:
        return False
    steps: list[Step] = []

    def choose() -> list[Node]:
        steps.extend(_gather(kernel, Step(running, running.context, *arguments)))
        return [step.node for step in steps[1:]]

    def run() -> bool:
        last = steps[-1].result
        assert last.spec.shape is not None and last.spec.dtype is not None
        try:
            out = CPU._empty(last.spec.shape, last.spec.dtype)
            _evaluate(steps, out)
        except Exception:
            return False  # no input has changed, so the op at fault can meet it again on its own
        last.fill(out)
        return True

    return absorb(choose, running, run)


def _evaluate(steps: Sequence[Step], out: Array) -> None:
    """Fill `out` with the last step's result. No input is changed."""
    program = Blockwise(out.shape, out.itemsize)
    places: dict[Source, int] = {}
    arrays = []
    results = {step.result for step in steps}
    for step in steps:
        for source in step.sources:
            if type(source) is Scalar:
                places[source] = program.constant(source.array)
            elif source not in places:
                arrays.append(source.array)
                places[source] = program.array(arrays[-1].shape)
        for spent in results.intersection(step.sources):  # a result has one reader
            program.release(places[spent])
        assert step.result.spec.dtype is not None
        if step is steps[-1]:
            places[step.result] = program.array(out.shape)
        else:
            places[step.result] = program.scratch(out.shape, step.result.spec.dtype)
        program.call(_in_own_context(step), [places[each] for each in (*step.sources, step.result)])
    program.run(*arrays, out)


def _in_own_context(step: Step) -> Callable[..., object]:
    """Each op has its own `np.errstate`. Only one thread at a time may be in a context."""
    function, copy = direct_call(step.plan.op, step.params), step.context.copy
    return lambda *arrays: copy().run(function, *arrays)


def _gather(kernel: object, first: Step) -> list[Step]:
    """`first` and the ops around it that need nothing but each other, in an order to run them."""
    steps = [first]
    while (reader := _sole_reader(steps[-1])) is not None:
        further = _with_producers(kernel, reader, first, steps[-1].node)
        if further is None or len(steps) + len(further) > _MOST_STEPS:
            break
        steps += further
    return steps


def _with_producers(
    kernel: object, last: Node, first: Step, gathered: Node, depth: int = 0
) -> list[Step] | None:
    """`last` after all that it waits for, bar `gathered`; None if any of that cannot join."""
    if (
        depth > _DEEPEST_BRANCH
        or last.function is not kernel
        or last.state not in (WAITING, READY)
        or last.queue is not first.node.queue
        or any(record.failure or record.failed_writes for record in last.reads)
    ):
        return None
    step, steps = Step(last, last.context, *last.args), []
    if not step.plan.op.elementwise or step.result.spec.shape != first.result.spec.shape:
        return None
    if depth and step.result.writer is not last:
        return None
    for earlier in last.predecessors or ():
        if earlier is not gathered:
            branch = _with_producers(kernel, earlier, first, gathered, depth + 1)
            if branch is None or _sole_reader(branch[-1]) is not last:
                return None
            steps += branch
        elif depth:
            return None
        (between,) = earlier.writes
        if sum(each is between for each in step.sources) != last.reads.count(between):
            return None  # it is read through a view
    return [*steps, step]


def _sole_reader(step: Step) -> Node | None:
    """The one instruction that can ever see the result of `step`, if there is just one."""
    result = step.result
    if result.readers and result.is_last_read(step.node):
        return next(iter(result.readers))
    return None
