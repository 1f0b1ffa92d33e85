"""A function traced for one signature. It is compiled for its first call."""

from __future__ import annotations

from typing import Any, Final

from aioflow._platform import running_loop
from aioflow.graphs.execution import tiering, views
from aioflow.graphs.execution.executable import Executable
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.trace.recorder import Recording
from aioflow.runtime import KERNEL, USER, is_tuple_of_leaves, issue, prepare, tree_unflatten
from aioflow.tensor import Buffer, Tensor, tensor_on
from aioflow.tensor.persistence import persistent

# Fewer ops compile in about 5 ms, which is how long another thread would keep the GIL anyway.
_MIN_OPS_TO_DEFER = 100  # not `Final`, which mypyc would inline: tests lower it
_may_run_native: Final[Any] = tiering.may_run_native


class Program:
    def __init__(self, name: str, recording: Recording, resources: Resources) -> None:
        self.name = name
        self.arguments = recording.arguments
        self.updated = [at for at, slot in enumerate(self.arguments) if slot in recording.updated]
        self.countdown = tiering.Countdown(recording.cpu_op_sizes, resources)
        # These four are the cache's.
        self.last_used = 0
        self.runs_eagerly = False  # its function changes a container that it is given
        self.guard: Any = None  # a `guards.Guard`
        self.variants: list[Program] = []  # of the same signature, for other values of a flag

        self._resources = resources
        # Under `resources.compile_lock`, the second takes the place of the first.
        self._recording: Recording | None = recording
        self._executable: Executable | None = None
        self._counted_down = False
        self._actions = recording.actions
        self._results = recording.results
        self._writable_results = recording.writable_results
        self._result_tree: Any = recording.result_tree
        self._returns_flat_tuple = is_tuple_of_leaves(self._result_tree)
        self._returns_views = any(ref.view is not None for ref in self._results)

        slots = [*self.arguments, *recording.used, *[ref.slot for ref in self._results]]
        self._boundary = {slot: at for at, slot in enumerate(dict.fromkeys(slots))}
        self._result_indices = [self._boundary[ref.slot] for ref in self._results]
        # What follows the arguments in a call's list: the captured tensors, and None for results.
        self._after_arguments = [slot.captured for slot in self._boundary][len(self.arguments) :]
        self._updates_captured = {
            slot.captured._buffer: slot in recording.updated
            for slot in recording.used
            if slot.captured is not None
        }

    def executable(self) -> Executable:
        """Compiles it, or waits for the thread that is doing so."""
        with self._resources.compile_lock:
            recording = self._recording
            if recording is not None:
                self._executable = Executable(self.name, recording, self._boundary, self._resources)
                self._recording = None
        assert self._executable is not None
        return self._executable

    def warm_up(self) -> None:
        """Compile all that any call would have to wait for, native code and kernels included."""
        for task in self.executable().compiled_tasks.values():
            task.precompile()
        self.countdown.skip()

    def accepts(self, arguments: tuple[Tensor, ...]) -> bool:
        """False if a tensor that it updates aliases another. The trace took them to be separate."""
        if self.runs_eagerly:
            return False
        updates_captured = self._updates_captured
        for each in arguments:
            if updates_captured.get(each._buffer):
                return False
        for at in self.updated:
            updated = arguments[at]
            if updated._view is not None and not updated._view.writable:
                raise ValueError(
                    f"{self.name}: it updates an argument that is read-only, as a broadcast or a "
                    "bucketed argument is"
                )
            if updated._buffer in updates_captured:
                return False
            aliases = [each for each in arguments if each._buffer is updated._buffer]
            if len(aliases) > 1 and not views.are_disjoint(aliases):
                return False
        return True

    def call(self, arguments: tuple[Tensor, ...]) -> Any:
        keys = [action() for action in self._actions]
        tensors: list[Any] = [x if x._view is None else views.contiguous(x) for x in arguments]
        for at in self.updated:
            if tensors[at] is not arguments[at] and arguments[at]._buffer.failed_writes is not None:
                persistent(tensors[at])  # so that a failed write to the copy fails the call too
        tensors.extend(self._after_arguments)
        native: bool = _may_run_native() if self._counted_down else self.countdown.count_call()
        self._counted_down = self._counted_down or native
        recording, executable = self._recording, self._executable
        if executable is not None:
            executable.start(tensors, keys, native, self._resources)
        elif recording is not None and _should_defer(recording):
            self._defer(recording, tensors, keys, native)
        else:
            self.executable().start(tensors, keys, native, self._resources)
        for at in self.updated:
            if tensors[at] is not arguments[at]:  # it updated a contiguous copy
                arguments[at][...] = tensors[at]
        results = [tensors[index] for index in self._result_indices]
        if self._returns_views:
            for at, ref in enumerate(self._results):
                results[at] = views.tensor_for(ref, results[at], self._writable_results[at])
        if self._result_tree is None:
            return results[0]
        if self._returns_flat_tuple:
            return tuple(results)
        return tree_unflatten(self._result_tree, iter(results))

    def _defer(
        self, recording: Recording, tensors: list[Any], keys: list[Any], native: bool
    ) -> None:
        """Issue the call as one instruction that compiles the program and then runs it."""
        boundary = self._boundary
        reads = tuple([tensors[boundary[slot]]._buffer for slot in recording.used])
        writes = [tensors[boundary[slot]]._buffer for slot in recording.updated]
        for ref in self._results:
            if tensors[boundary[ref.slot]] is None:
                writes.append(Buffer(ref.slot.spec, None))
                tensors[boundary[ref.slot]] = tensor_on(writes[-1])
        # Holding the caller's own tensors would keep back-pressure from counting those it drops.
        aliases = [Tensor(x._buffer, x._view, x._spec, None) for x in tensors]
        run = _DeferredCall(self, aliases, keys, native)
        kind = USER if recording.has_custom_ops else KERNEL
        queue = self._resources.queue(next(iter(recording.devices)), 0)
        issue(prepare(kind, self.name, run, (), reads, tuple(writes), queue))


class _DeferredCall:
    def __init__(self, program: Program, tensors: list[Any], keys: list[Any], native: bool) -> None:
        self._program, self._tensors, self._keys, self._native = program, tensors, keys, native

    def __call__(self) -> None:
        self._program.executable().run_serially(self._tensors, self._keys, self._native)

    def with_spoilt_inputs(self) -> None:
        """The runtime calls this instead if an input has failed. Each task checks its own."""
        self.__call__()


def _should_defer(recording: Recording) -> bool:
    """Whether compiling would stall an event loop, and one instruction can do the whole call."""
    if running_loop() is None or len(recording.log) < _MIN_OPS_TO_DEFER:
        return False
    return len(recording.devices) == 1 and not recording.has_call_outs
