"""All that depends on the internals of CPython or Linux. Each piece says why it is needed."""

from aioflow._platform.compiled import COMPILED, core_status  # first: it decides how the rest loads
from aioflow._platform.finalizers import keep_interrupts_in_finalizers
from aioflow._platform.frames import (
    caller_frames,
    clear_our_callers,
    drop_our_frames,
    is_our_file,
    is_ours,
    stack_outwards,
)
from aioflow._platform.host import (
    SharedMapping,
    give_way_to_waking_threads,
    gpu_count,
    name_this_thread,
    peak_host_memory,
    shared_mappings,
    usable_cores,
    usable_memory,
    watch_process,
)
from aioflow._platform.huge_pages import move_to_huge_pages
from aioflow._platform.imports import forget_unfinished_imports, wait_for_imports
from aioflow._platform.interpreter import (
    before_threads_are_joined,
    end_by_sigint,
    frames_of_threads,
    lock_ownership_test,
    make_sequence,
    multiprocessing_child_failed,
    never_free,
    reference_count,
    reset_lock,
    running_loop,
    set_running_loop,
    when_freed,
)
from aioflow._platform.interrupts import uninterrupted
from aioflow._platform.tasks import (
    AsyncGeneratorWatch,
    clear_wrapper_later,
    completed_by,
    generator_entering,
    has_raised,
    held_up_by,
    is_awaited_by,
)
from aioflow._platform.threads import HelperThread, start_daemon
from aioflow._platform.user_code import users_frame

__all__ = [
    "COMPILED",
    "AsyncGeneratorWatch",
    "HelperThread",
    "SharedMapping",
    "before_threads_are_joined",
    "caller_frames",
    "clear_our_callers",
    "clear_wrapper_later",
    "completed_by",
    "core_status",
    "drop_our_frames",
    "end_by_sigint",
    "forget_unfinished_imports",
    "frames_of_threads",
    "generator_entering",
    "give_way_to_waking_threads",
    "gpu_count",
    "has_raised",
    "held_up_by",
    "is_awaited_by",
    "is_our_file",
    "is_ours",
    "keep_interrupts_in_finalizers",
    "lock_ownership_test",
    "make_sequence",
    "move_to_huge_pages",
    "multiprocessing_child_failed",
    "name_this_thread",
    "never_free",
    "peak_host_memory",
    "reference_count",
    "reset_lock",
    "running_loop",
    "set_running_loop",
    "shared_mappings",
    "stack_outwards",
    "start_daemon",
    "uninterrupted",
    "usable_cores",
    "usable_memory",
    "users_frame",
    "wait_for_imports",
    "watch_process",
    "when_freed",
]
