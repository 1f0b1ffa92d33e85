"""Instructions, their order, streams, scopes and the session. Knows no arrays.

One instruction's path: `submit` prepares a node, `issuing` hands it to the scheduler in `core`, a
thread in `execution` runs it, and `waiting` wakes whoever asked for it.

Other packages import from here alone. They read nodes, queues, `scheduler` and `state`, and change
them only through these functions.
"""

from aioflow.runtime.arguments import PLAIN, Binding, Operand, load
from aioflow.runtime.backpressure import throttle
from aioflow.runtime.callsite import Callsite, format_line, format_stack, locate, user_frame
from aioflow.runtime.context import (
    EnteredStream,
    current_node,
    current_worker,
    detached_context,
    entered_scope,
    entered_stream,
)
from aioflow.runtime.core.failure import Failure, describe_failures, describe_unseen
from aioflow.runtime.core.node import (
    COLLECTIVE,
    FETCH,
    FINISHED,
    KERNEL,
    LAUNCHED,
    NEW,
    READY,
    RETIRED,
    RUNNING,
    TINY,
    USER,
    WAITING,
    Node,
    unretired,
)
from aioflow.runtime.core.record import HEAVY_BYTES, Record, Weight
from aioflow.runtime.core.run_queue import RunQueue, next_queue_number
from aioflow.runtime.errors import (
    AioflowError,
    BackPressureWarning,
    ClosedError,
    CollectiveError,
    CollectiveMismatch,
    DeadlockError,
    DeviceError,
    DeviceUnavailable,
    ForkError,
    InstructionCancelled,
    InstructionError,
    OutOfMemoryError,
    Overloaded,
    ThreadLimitError,
    add_note,
)
from aioflow.runtime.execution.background import expect_end, prepare_background
from aioflow.runtime.execution.call import call
from aioflow.runtime.execution.coroutines import end_task
from aioflow.runtime.execution.external import caller_queue
from aioflow.runtime.execution.futures import after, release_if_stalled, run_as_task
from aioflow.runtime.execution.in_caller import HANDOVER_COST, QUEUEING_COST, run_in_caller
from aioflow.runtime.execution.launcher import Launcher
from aioflow.runtime.execution.out_of_memory import retry_allocation
from aioflow.runtime.execution.parallel_for import parallel_for
from aioflow.runtime.execution.polling import issue_and_poll_here, poll_soon, polled_queue
from aioflow.runtime.execution.wakeups import Latch, ThreadWakeup
from aioflow.runtime.execution.worker import (
    ThreadWorker,
    coroutine_queue,
    cpu_queue,
    new_queue,
    threads_of,
)
from aioflow.runtime.indirect_waits import IndirectWait
from aioflow.runtime.instruction import Instruction, Resource
from aioflow.runtime.issuing import detach, issue, issue_unthrottled, new_failure, prepare, queue_of
from aioflow.runtime.lifecycle.fork import hold_while_forking, install_fork_hooks
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.lifecycle.session import (
    Session,
    configure,
    drain,
    finish_reset,
    leave_failures_to_runner,
    options_restored,
    pending_work,
    session,
    synchronize,
)
from aioflow.runtime.lifecycle.shutdown import (
    close_session,
    install_exit_hooks,
    is_exiting_badly,
    is_shutting_down,
    limit_exit_wait,
    note_program_end,
    only_finishing_work,
)
from aioflow.runtime.operations import (
    absorb,
    cancel,
    close_queue,
    complete_launches,
    fail_unstarted,
    on_end,
    on_wait,
    orphan,
    pending_nodes,
    recount,
)
from aioflow.runtime.rank_env import (
    GPUS_OF_ALL_RANKS,
    Placement,
    core_share,
    find_placement,
    has_gpus_to_itself,
    mpi_placement,
)
from aioflow.runtime.scope import WorkGroup, scope
from aioflow.runtime.session_state import (
    after_unlock,
    capture_callsite,
    capture_line,
    change,
    get_options,
    has_backlog,
    holding_lock,
    is_closed,
    locked,
    scheduler,
    state,
)
from aioflow.runtime.stream import Stream, close_and_join
from aioflow.runtime.submission import choose_queue
from aioflow.runtime.submit import submit
from aioflow.runtime.waiting import (
    Batch,
    block,
    block_for_all,
    blocking_section,
    issued_between,
    result_of,
    wait_for_all,
)

__all__ = [
    "COLLECTIVE",
    "FETCH",
    "FINISHED",
    "GPUS_OF_ALL_RANKS",
    "HANDOVER_COST",
    "HEAVY_BYTES",
    "KERNEL",
    "LAUNCHED",
    "NEW",
    "PLAIN",
    "QUEUEING_COST",
    "READY",
    "RETIRED",
    "RUNNING",
    "TINY",
    "USER",
    "WAITING",
    "AioflowError",
    "BackPressureWarning",
    "Batch",
    "Binding",
    "Callsite",
    "ClosedError",
    "CollectiveError",
    "CollectiveMismatch",
    "DeadlockError",
    "DeviceError",
    "DeviceUnavailable",
    "EnteredStream",
    "Failure",
    "ForkError",
    "IndirectWait",
    "Instruction",
    "InstructionCancelled",
    "InstructionError",
    "Latch",
    "Launcher",
    "Node",
    "Operand",
    "OutOfMemoryError",
    "Overloaded",
    "Placement",
    "Record",
    "Resource",
    "RunQueue",
    "Session",
    "Stream",
    "ThreadLimitError",
    "ThreadWakeup",
    "ThreadWorker",
    "Weight",
    "WorkGroup",
    "absorb",
    "add_note",
    "after",
    "after_unlock",
    "block",
    "block_for_all",
    "blocking_section",
    "call",
    "caller_queue",
    "cancel",
    "capture_callsite",
    "capture_line",
    "change",
    "choose_queue",
    "close_and_join",
    "close_queue",
    "close_session",
    "complete_launches",
    "configure",
    "core_share",
    "coroutine_queue",
    "cpu_queue",
    "current_node",
    "current_worker",
    "describe_failures",
    "describe_unseen",
    "detach",
    "detached_context",
    "drain",
    "end_task",
    "entered_scope",
    "entered_stream",
    "expect_end",
    "fail_unstarted",
    "find_placement",
    "finish_reset",
    "format_line",
    "format_stack",
    "get_options",
    "has_backlog",
    "has_gpus_to_itself",
    "hold_while_forking",
    "holding_lock",
    "hooks",
    "install_exit_hooks",
    "install_fork_hooks",
    "is_closed",
    "is_exiting_badly",
    "is_shutting_down",
    "issue",
    "issue_and_poll_here",
    "issue_unthrottled",
    "issued_between",
    "leave_failures_to_runner",
    "limit_exit_wait",
    "load",
    "locate",
    "locked",
    "mpi_placement",
    "new_failure",
    "new_queue",
    "next_queue_number",
    "note_program_end",
    "on_end",
    "on_wait",
    "only_finishing_work",
    "options_restored",
    "orphan",
    "parallel_for",
    "pending_nodes",
    "pending_work",
    "poll_soon",
    "polled_queue",
    "prepare",
    "prepare_background",
    "queue_of",
    "recount",
    "release_if_stalled",
    "result_of",
    "retry_allocation",
    "run_as_task",
    "run_in_caller",
    "scheduler",
    "scope",
    "session",
    "state",
    "submit",
    "synchronize",
    "threads_of",
    "throttle",
    "unretired",
    "user_frame",
    "wait_for_all",
]
